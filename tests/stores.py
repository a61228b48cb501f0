"""An S3 server and a Cloud Storage emulator on loopback, with made-up keys and no look-up of any other."""

import contextlib
import json
import logging
import threading

import fsspec
import pytest
from gcp_storage_emulator.server import create_server
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

from tfpar.cluster.launcher.probe import free_ports

BUCKET = "bucket"


class S3:
    """`interfere(method, path with query, body stream)` sees each request first. It may return a status to answer."""

    def __init__(self):
        self._app = create_backend_app("s3")
        self.interfere = lambda *_: None

    def __call__(self, request, respond):
        path = f"{request['PATH_INFO']}?{request['QUERY_STRING']}"
        if status := self.interfere(request["REQUEST_METHOD"], path, request["wsgi.input"]):
            respond(status, [("Content-Length", "0")])
            return []
        return self._app(request, respond)


@contextlib.contextmanager
def serving():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3, (port,) = S3(), free_ports(1)
    with pytest.MonkeyPatch.context() as patch, create_server("127.0.0.1", port, in_memory=True, default_bucket=BUCKET):
        server = make_server("127.0.0.1", 0, s3, threaded=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = {
            "s3": {"default_block_size": 5 * 2**20},  # the least, so that small files go in parts too
            "gs": {"token": "anon", "project": "made-up", "endpoint_url": f"http://127.0.0.1:{port}"},
        }
        variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # or it would ask Google about the bucket
            "no_proxy": "*",
        }
        for scheme, each in options.items():
            patch.setitem(fsspec.config.conf, scheme, each)
            variables[f"FSSPEC_{scheme.upper()}"] = json.dumps(each)
        for name, value in variables.items():
            patch.setenv(name, value)
        fsspec.filesystem("s3").mkdir(BUCKET)
        try:
            yield s3
        finally:
            server.shutdown()
