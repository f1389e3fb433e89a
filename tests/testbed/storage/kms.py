"""A proxy that makes an S3 server answer as one that encrypts with KMS: no ETag is an MD5."""

import re
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_DIGEST = re.compile("[0-9a-f]{32}")


class KmsProxy(ThreadingHTTPServer):
    """It listens on loopback. Make it in the thread that opened the bed."""

    def __init__(self, s3):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = s3.side
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.says_kms = True  # Without the header, a wrong ETag means damage.
        self.uploads = []  # The headers of each request that carried data.
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "PUT" and sent:
            self.server.uploads.append(self.headers)
        upstream = HTTPConnection(*self.server.upstream)
        upstream.request(self.command, self.path, sent or None, dict(self.headers))
        reply = upstream.getresponse()
        body, headers = reply.read(), {name.lower(): text for name, text in reply.getheaders()}
        upstream.close()
        # A part's ETag comes back in a signed request, which cannot be changed.
        if "etag" in headers and "partNumber=" not in self.path:
            headers["etag"] = _scramble(headers["etag"])
            if self.server.says_kms:
                headers["x-amz-server-side-encryption"] = "aws:kms"
        if "xml" in headers.get("content-type", ""):
            body = re.sub("<ETag>.*?</ETag>", lambda m: _scramble(m[0]), body.decode()).encode()
        headers.pop("transfer-encoding", None)
        self.send_response_only(reply.status)
        for name, text in {"content-length": len(body), **headers}.items():
            self.send_header(name, str(text))
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET


def _scramble(text):
    return _DIGEST.sub(lambda digest: digest[0][::-1], text)
