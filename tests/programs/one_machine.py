"""A worker of test_ports.py's job. It runs until the file `end` appears, and leaves a forked child behind."""

import os
import time
import urllib.request
from pathlib import Path

import tfpar
from tfpar.cluster import cache

job = tfpar.init()
assert urllib.request.getproxies()["https"] and not urllib.request.proxy_bypass("localhost")
cache.folder("data").mkdir(exist_ok=True)
if not os.fork():
    time.sleep(120)
    os._exit(0)
print("running", flush=True)
while not job.broadcast(Path("end").exists()):
    time.sleep(0.05)
