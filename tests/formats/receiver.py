"""An OTLP receiver on loopback, over gRPC and HTTP, built on the protocol's official service and messages."""

import base64
import gzip
import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


def spans_of(request):
    return [
        span for resource in request.resource_spans for scope in resource.scope_spans for span in scope.spans
    ]


def spans_of_json(text):
    """OTLP's JSON is protobuf's, except that ids are hex. Unknown fields are refused."""

    def with_base64_ids(fields):
        for name in {"traceId", "spanId", "parentSpanId"} & fields.keys():
            fields[name] = base64.b64encode(bytes.fromhex(fields[name])).decode()
        return fields

    document = json.loads(text, object_hook=with_base64_ids)
    return spans_of(json_format.ParseDict(document, messages.ExportTraceServiceRequest()))


def attributes_of(item):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in item.attributes}


class Receiver(service.TraceServiceServicer):
    def __init__(self):
        self.spans, self.resource, self.headers = [], {}, {}
        self._arrived = threading.Condition()
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_endpoint = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        take = self._take

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
                if self.path == "/v1/traces":
                    take(messages.ExportTraceServiceRequest.FromString(body), self.headers.items())
                self.send_response(200 if self.path == "/v1/traces" else 404)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.http_endpoint = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(None).wait()
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, context):
        self._take(request, context.invocation_metadata())
        return messages.ExportTraceServiceResponse()

    def wait_for(self, name):
        with self._arrived:
            assert self._arrived.wait_for(lambda: any(span.name == name for span in self.spans), 60)

    def _take(self, request, headers):
        with self._arrived:
            self.spans += spans_of(request)
            self.resource = attributes_of(request.resource_spans[0].resource)
            self.headers = {name.lower(): value for name, value in headers}
            self._arrived.notify_all()
