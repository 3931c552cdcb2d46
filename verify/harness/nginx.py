"""nginx in front of a server, with its default proxy settings."""

import asyncio
import contextlib
import os
import shutil

from harness.processes import Process, free_port, scratch

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")


@contextlib.asynccontextmanager
async def nginx_before(url):
    """Yields its URL, and a function that gives the status of each POST so far."""
    folder, port = scratch(), free_port()
    spools = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; user root; pid pid; events {{}}
        http {{
            {spools}
            log_format brief '$request_method $status';
            access_log access.log brief;
            server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {str(url).rstrip("/")}; }} }}
        }}
    """)

    def statuses():
        return [int(line[5:]) for line in (folder / "access.log").read_text().splitlines() if line.startswith("POST")]

    with Process([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        await asyncio.to_thread(process.wait_for_url, f"http://127.0.0.1:{port}/health")
        yield f"http://127.0.0.1:{port}", statuses
