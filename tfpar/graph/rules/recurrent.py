"""Kernels that run through a whole sequence."""

from typing import Any

from tfpar.graph.ir import Node
from tfpar.graph.layouts import REPLICATED
from tfpar.graph.rules.base import Plan, Rule, rule
from tfpar.graph.rules.signatures import define, parse


@rule("CudnnRNN CudnnRNNV2 CudnnRNNV3 CudnnRNNBackprop CudnnRNNBackpropV2 CudnnRNNBackpropV3")
def cudnn(node: Node) -> Rule | None:
    """Only an LSTM has a second state. For the other cells a dummy stands in its place, which nothing reads."""
    source, output, state = ("TbI", "Tb_", "LbH") if node.attr("time_major", True) else ("bTI", "bT_", "bLH")
    is_lstm = node.attr("rnn_mode") == "lstm"
    taken, given = (state, state) if is_lstm else ("~", "?")
    inputs = [source, state, taken, "P", *["b"] * node.type.endswith("V3")]
    reserves = ["?"] * (1 + ("V" in node.type))
    outputs = [output, state, given, *reserves]
    if "Backprop" in node.type:
        inputs += [output, state, taken] * 2 + reserves
        outputs = [source, state, given, "P"]

    def adapt(plan: Plan, *_: Any) -> Plan:
        plan.outputs[2] = plan.outputs[2] if is_lstm else REPLICATED
        plan.fillers = {4: 1} if node.type.endswith("V3") else {}  # cuDNN refuses a batch without any steps
        return plan

    text = f"{','.join(inputs)}->{','.join(outputs)}"
    return parse(node, text, combine="sum", adapt=adapt, needs_rows=True, is_heavy=True)


define("BlockLSTM BlockLSTMV2", "~, TbI, bH, bH -> TbH, TbH, TbH, TbH, TbH, TbH, TbH", needs_rows=True)
