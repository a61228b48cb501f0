"""Run on each worker of a job, checks that they can sum over all of them."""

from tfpar.backends.job import init

if __name__ == "__main__":
    job = init()
    total, expected = job.all_reduce(job.rank + 1), job.num_workers * (job.num_workers + 1) // 2
    if job.num_workers < 2 or total != expected:
        raise SystemExit(f"{job.num_workers} worker(s) summed their numbers to {total}, not {expected}.")
    print(f"The sum over {job.num_workers} workers is right.")
