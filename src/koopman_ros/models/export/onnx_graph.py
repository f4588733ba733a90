"""The whole forecast as an ONNX graph."""

import json

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from koopman_ros import __version__
from koopman_ros.models.export.onnx_builder import GraphBuilder, GraphTensor
from koopman_ros.models.export.portable_forecast import PortableForecast
from koopman_ros.models.parts import ModelParts

OPSET_VERSION = 17
IR_VERSION = 8


def build_forecast_model(model: ModelParts, steps: int) -> ModelProto:
    """Return an ONNX model that forecasts `steps` samples.

    Its inputs are `states` (batch, history, n) and, if m > 0, `inputs` (batch, history - 1 + steps, m). Its
    output is `forecast` (batch, steps, n). All are float64, in the data's units.
    """
    builder = GraphBuilder()
    forecast: PortableForecast[GraphTensor] = PortableForecast(model)
    history = model.history
    states = GraphTensor(builder, "states")
    inputs = GraphTensor(builder, "inputs" if model.input_names else "")

    def list_rows(tensor: GraphTensor, start: int, count: int) -> list[GraphTensor]:
        return [builder.add_node("Gather", tensor, row, axis=1) for row in range(start, start + count)]

    segment_steps = model.relift_steps or steps
    segments = []
    for start in range(0, steps, segment_steps):
        length = min(segment_steps, steps - start)
        memory = forecast.initialize(
            builder, list_rows(states, 0, history), list_rows(inputs, start, history - 1)
        )
        first_row = start + history - 1
        segments.append(
            _add_scan(builder, forecast, memory, inputs[:, first_row : first_row + length], length)
        )
        states = builder.concatenate([states, segments[-1]])[:, length : length + history]
    builder.nodes.append(
        helper.make_node("Concat", [segment.name for segment in segments], ["forecast"], axis=1)
    )

    graph_inputs = [_describe_tensor("states", history, len(model.state_names))]
    if model.input_names:
        graph_inputs.append(_describe_tensor("inputs", history - 1 + steps, len(model.input_names)))
    graph_outputs = [_describe_tensor("forecast", steps, len(model.state_names))]
    onnx_model = helper.make_model(
        helper.make_graph(builder.nodes, "forecast", graph_inputs, graph_outputs, builder.initializers),
        opset_imports=[helper.make_opsetid("", OPSET_VERSION)],
        ir_version=IR_VERSION,
        producer_name="koopman_ros",
        producer_version=__version__,
    )
    metadata = {
        "kind": model.kind,
        "dt": model.dt,
        "history": history,
        "state_names": model.state_names,
        "input_names": model.input_names,
        "disturbance_names": model.disturbance_names,
    }
    helper.set_model_props(onnx_model, {key: json.dumps(value) for key, value in metadata.items()})
    return onnx_model


def _describe_tensor(name: str, row_count: int, channel_count: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.DOUBLE, ["batch", row_count, channel_count])


def _add_scan(
    builder: GraphBuilder,
    forecast: PortableForecast[GraphTensor],
    memory: GraphTensor,
    inputs: GraphTensor,
    steps: int,
) -> GraphTensor:
    """Add a Scan of `forecast.step` along `inputs` (batch, steps, m), and return the states after each."""
    arguments = [builder.create_tensor(), builder.create_tensor()]
    with builder.collect_subgraph_nodes() as nodes:
        results = forecast.step(builder, arguments[0], arguments[1] if inputs.name else inputs)
    body_inputs, body_outputs = (
        [helper.make_tensor_value_info(tensor.name, TensorProto.DOUBLE, [None, None]) for tensor in tensors]
        for tensors in (arguments, results)
    )
    body = helper.make_graph(nodes, "step", body_inputs, body_outputs)
    sequence = inputs if inputs.name else np.zeros((1, steps, 1))  # which sets the number of iterations
    builder.add_node(
        "Scan", memory, sequence, body=body, num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1]
    )
    trajectory = builder.create_tensor()
    builder.nodes[-1].output.append(trajectory.name)  # the first output is the final memory
    return trajectory
