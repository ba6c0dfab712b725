"""A real S3 server on loopback."""

import os
from urllib.request import build_opener

import fsspec
import pytest


@pytest.fixture(scope="module")
def s3():
    s3fs = pytest.importorskip("s3fs")
    moto = pytest.importorskip("moto.server")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        settings = {
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        server = moto.ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            filesystem = fsspec.filesystem("s3")
            filesystem.mkdir("bucket")
            yield filesystem
        finally:
            # moto keeps its buckets for the whole process, not for one server.
            build_opener().open(f"{endpoint}/moto-api/reset", data=b"").close()
            s3fs.S3FileSystem.clear_instance_cache()
            server.stop()
