#!/bin/sh
# Regenerates the Python stubs of headrace/v1/*.proto.
# Stubs refuse a runtime older than their generator, so this uses the oldest that we support.
set -eu
cd "$(dirname "$0")"
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT
python3 -m venv "$tools"
"$tools/bin/pip" install --quiet grpcio-tools==1.84.0 mypy-protobuf==5.1.0
PATH="$tools/bin:$PATH"
python -m grpc_tools.protoc -I. --python_out=. --mypy_out=. headrace/v1/*.proto
python -m grpc_tools.protoc -I. --grpc_python_out=. --mypy_grpc_out=. \
  headrace/v1/inference.proto headrace/v1/admin.proto
