"""Check this machine or a cluster, measure its links, and name what is wrong with its fix."""

import argparse
import json
import sys
from typing import Any

from tfpar.cli import arguments
from tfpar.cluster.environments import timeouts
from tfpar.cluster.launcher import commands, probe
from tfpar.diagnostics import doctor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_job_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, which `tfpar plan --link` reads")


def run(options: argparse.Namespace) -> int:
    launch, hosts = arguments.read_job(options, doctor.PROGRAM, timeouts.silence(), len(probe.gpus()) or 2)
    only = commands.asked_backend(options.backend)
    result = doctor.examine(launch, hosts, only, lambda text: print(text, file=sys.stderr, flush=True))
    print(json.dumps(result, indent=2) if options.json else _as_text(result))
    return 0 if result["ok"] else 1


def _as_text(result: dict[str, Any]) -> str:
    lines = []
    for name, facts in result["hosts"].items():
        versions = (f"{package} {version}" for package, version in facts["versions"].items() if version != "none")
        gpus = ", ".join(f"{gpu['name']} ({gpu['memory'] / 1e9:.0f} GB)" for gpu in facts["gpus"]) or "no GPU"
        lines += [f"\n{name}: {facts['cores']} cores, {gpus}", f"  {', '.join(versions)}"]
        if facts["horovod_built_for"]:
            lines.append(f"  Horovod was built for TensorFlow {facts['horovod_built_for']}")
    lines.append("")
    for name, outcome in result["backends"].items():
        if not outcome["usable"]:
            lines.append(f"{name}: {outcome['reason']}")
            continue
        built = f"; built with {', '.join(outcome['transports'])}" if outcome["transports"] else ""
        devices = ", ".join(dict.fromkeys(outcome["devices"]))
        lines.append(f"{name}: {outcome['replicas']} replica(s) on {devices}{built}.")
        for check in outcome["checks"]:
            verdict = "failed; see below" if check["error"] else f"equals plain Keras's, to {check['difference']:.0e}"
            lines.append(f"  The step of a net {doctor.describe_check(check)} {verdict}.")
        if link := outcome["link"]:
            speed = f"{1000 * outcome['all_reduce_seconds']:.2f} ms, bandwidth {link['bandwidth'] / 1e6:,.0f} MB/s"
            slowdown = f"Side by side, computing takes {link['slowdown']:.2f} times as long."
            lines.append(f"  All-reduce: latency {speed}. {slowdown}")
    for finding in result["findings"]:
        lines += [f"\n{finding['level'].upper()}: {finding['problem']}", f"  Fix: {finding['fix']}"]
    failures = sum(finding["level"] == "failure" for finding in result["findings"])
    return "\n".join([*lines, f"\n{failures} failure(s)." if failures else "\nNo failure."])
