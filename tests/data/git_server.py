"""Serves git repositories over HTTP, to one user: git_server.py ADDRESS PORT FOLDER USER:PASSWORD"""

import base64
import http.server
import os
import subprocess
import sys

address, port, folder, login = sys.argv[1:]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] != f"Basic {base64.b64encode(login.encode()).decode()}":
            self.wfile.write(b'HTTP/1.0 401 Unauthorized\r\nWWW-Authenticate: Basic realm="git"\r\n\r\n')
            return
        path, _, query = self.path.partition("?")
        env = {"GIT_PROJECT_ROOT": folder, "GIT_HTTP_EXPORT_ALL": "1", "PATH_INFO": path, "QUERY_STRING": query}
        env |= {"REQUEST_METHOD": self.command, "CONTENT_TYPE": self.headers.get("Content-Type", "")}
        env["GIT_PROTOCOL"] = self.headers.get("Git-Protocol", "")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        done = subprocess.run(["git", "http-backend"], input=body, env=os.environ | env, stdout=subprocess.PIPE)
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + done.stdout)

    do_POST = do_GET

    def log_message(self, *_):
        pass


with http.server.ThreadingHTTPServer((address, int(port)), Handler) as server:
    print("listening", flush=True)
    server.serve_forever()
