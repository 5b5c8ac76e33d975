"""The names and types of the fields of Triton's model configuration, as a protobuf message.

Only the text and JSON forms are ever read, so the field numbers are arbitrary.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from engine.datatypes import DTYPES

CONFIG_TYPES = {
    "TYPE_STRING" if name == "BYTES" else f"TYPE_{name}": dtype for name, dtype in DTYPES.items()
}

_ENUMS = {
    "DataType": " ".join(["TYPE_INVALID", *CONFIG_TYPES]),
    "Format": "FORMAT_NONE FORMAT_NHWC FORMAT_NCHW",
    "Kind": "KIND_AUTO KIND_GPU KIND_CPU KIND_MODEL",
    "TimeoutAction": "REJECT DELAY",
    "Priority": "PRIORITY_DEFAULT PRIORITY_MAX PRIORITY_MIN",
    "SecondaryKind": "KIND_NVDLA",
}

# Each field is name:type. A type may be a list, `type[]`, or a map, `key>value`.
_TENSOR = """name:string data_type:DataType dims:int64[] reshape:Reshape is_shape_tensor:bool
    is_non_linear_format_io:bool"""
_MESSAGES = {
    "ModelConfig": """name:string platform:string backend:string runtime:string
        version_policy:VersionPolicy max_batch_size:int32 input:Input[] output:Output[]
        dynamic_batching:DynamicBatching model_warmup:Warmup[] default_model_filename:string
        instance_group:InstanceGroup[] optimization:Optimization parameters:string>Parameter
        cc_model_filenames:string>string metric_tags:string>string response_cache:Switch
        model_metrics:Metrics
        model_transaction_policy:TransactionPolicy sequence_batching:Empty
        ensemble_scheduling:Empty batch_input:Empty[] batch_output:Empty[] model_operations:Empty
        model_repository_agents:Empty""",
    "Input": f"{_TENSOR} format:Format optional:bool allow_ragged_batch:bool",
    "Output": f"{_TENSOR} label_filename:string",
    "Reshape": "shape:int64[]",
    "VersionPolicy": "latest:Latest all:Empty specific:Specific",
    "Latest": "num_versions:uint32",
    "Specific": "versions:int64[]",
    "DynamicBatching": """preferred_batch_size:int32[] max_queue_delay_microseconds:uint64
        preserve_ordering:bool priority_levels:uint64 default_priority_level:uint64
        default_queue_policy:QueuePolicy priority_queue_policy:uint64>QueuePolicy""",
    "QueuePolicy": """timeout_action:TimeoutAction default_timeout_microseconds:uint64
        allow_timeout_override:bool max_queue_size:uint32""",
    "Warmup": "name:string batch_size:uint32 count:uint32 inputs:string>WarmupInput",
    "WarmupInput": """data_type:DataType dims:int64[] zero_data:bool random_data:bool
        input_data_file:string""",
    "InstanceGroup": """name:string kind:Kind count:int32 gpus:int32[] profile:string[]
        passive:bool host_policy:string rate_limiter:RateLimiter
        secondary_devices:SecondaryDevice[]""",
    "SecondaryDevice": "kind:SecondaryKind device_id:int64",
    "RateLimiter": "resources:Resource[] priority:uint32",
    "Resource": "name:string global:bool count:uint32",
    "Optimization": """graph:Graph priority:Priority cuda:Cuda execution_accelerators:Accelerators
        input_pinned_memory:Switch output_pinned_memory:Switch eager_batching:bool
        gather_kernel_buffer_threshold:uint32""",
    "Graph": "level:int32",
    "Cuda": "graphs:bool busy_wait_events:bool output_copy_stream:bool graph_spec:GraphSpec[]",
    "GraphSpec": "batch_size:int32 input:string>Shape graph_lower_bound:LowerBound",
    "LowerBound": "batch_size:int32 input:string>Shape",
    "Shape": "dim:int64[]",
    "Metrics": "metric_control:MetricControl[]",
    "MetricControl": "metric_identifier:MetricIdentifier histogram_options:HistogramOptions",
    "MetricIdentifier": "family:string",
    "HistogramOptions": "buckets:double[]",
    "Accelerators": """gpu_execution_accelerator:Accelerator[]
        cpu_execution_accelerator:Accelerator[]""",
    "Accelerator": "name:string parameters:string>string",
    "Parameter": "string_value:string",
    "TransactionPolicy": "decoupled:bool",
    "Switch": "enable:bool",
    "Empty": "",
}


def _add_field(message: descriptor_pb2.DescriptorProto, name: str, type: str) -> None:
    field = message.field.add(name=name, number=len(message.field) + 1)
    field.label = field.LABEL_REPEATED if "[" in type or ">" in type else field.LABEL_OPTIONAL
    type = type.removesuffix("[]")
    if ">" in type:
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
        entry.options.map_entry = True
        for part, part_type in zip(("key", "value"), type.split(">"), strict=True):
            _add_field(entry, part, part_type)
        type = entry.name
    if type.islower():
        field.type = getattr(field, f"TYPE_{type.upper()}")
    else:
        field.type_name = type


def _build() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="model_config.proto", package="inference")
    for name, values in _ENUMS.items():
        enum = file.enum_type.add(name=name)
        for number, value in enumerate(values.split()):
            enum.value.add(name=value, number=number)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field in fields.split():
            _add_field(message, *field.split(":"))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("inference.ModelConfig"))


ModelConfig = _build()


def enum_name(message: Any, field: str) -> str:
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return str(values[getattr(message, field)].name)


def as_json(message: Any) -> dict[str, Any]:
    """The fields that are set. Protobuf's own JSON would make strings of 64-bit integers."""

    def plain(value: Any) -> Any:
        if hasattr(value, "ListFields"):
            return as_json(value)
        if hasattr(value, "items"):
            return {str(key): plain(item) for key, item in value.items()}
        return value if isinstance(value, str | int | float) else list(map(plain, value))

    return {
        field.name: enum_name(message, field.name) if field.enum_type else plain(value)
        for field, value in message.ListFields()
    }
