from importlib import import_module
from pathlib import Path

import grpc_tools
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc

from headrace.v1 import admin_pb2, inference_pb2, load_report_pb2

PROTO_ROOT = Path(__file__).parents[2] / "proto"


@pytest.mark.parametrize("stubs", [inference_pb2, admin_pb2, load_report_pb2])
def test_the_committed_stubs_match_the_proto(tmp_path, stubs):
    well_known = Path(grpc_tools.__file__).parent / "_proto"
    output = tmp_path / "descriptors"
    flags = [f"-I{PROTO_ROOT}", f"-I{well_known}", f"--descriptor_set_out={output}"]
    assert protoc.main(["protoc", *flags, str(PROTO_ROOT / stubs.DESCRIPTOR.name)]) == 0
    (compiled,) = FileDescriptorSet.FromString(output.read_bytes()).file
    for message in compiled.message_type:
        for field in (field for each in (message, *message.nested_type) for field in each.field):
            field.ClearField("json_name")  # stubs leave out what can be derived

    committed = FileDescriptorProto.FromString(stubs.DESCRIPTOR.serialized_pb)
    assert committed == compiled, "the stubs are stale: run proto/generate.sh"
    for service in compiled.service:
        servicer = getattr(import_module(f"{stubs.__name__}_grpc"), f"{service.name}Servicer")
        assert all(hasattr(servicer, method.name) for method in service.method)
