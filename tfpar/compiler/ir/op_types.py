"""Every type of op that tfpar's graphs have besides TensorFlow's own. The verifier refuses any other.

A pass gives such an op its parameters as attributes, and registers with `ops.kernel` how it is computed.
"""

from typing import NamedTuple


class OpType(NamedTuple):
    meaning: str
    is_collective: bool = False
    suits_xla: bool = False  # it is spelled in ops that mean the same inside XLA


OWN = {
    # What `emit` knows by name
    "Captured": OpType("A variable's handle, or another tensor from outside the step."),
    "Replica": OpType("The index of the replica that runs the graph."),
    "Compiled": OpType("An XLA cluster. The results of its body are used directly."),
    "Kernels": OpType("A run of native kernels. Its first input is the table that lists their calls."),
    "Demand": OpType("Takes what one worker's print, summary or assertion needs, so that all make its collectives."),
    "AllReduce": OpType("From partial to replicated. After bucketing, it takes many tensors.", is_collective=True),
    "AllGather": OpType("From sharded to replicated.", is_collective=True),
    "ReduceScatter": OpType("From partial to sharded.", is_collective=True),
    "Broadcast": OpType("The first replica's value, on all.", is_collective=True),
    # Changes of placement without communication
    "Dims": OpType("Arithmetic on lengths and row counts."),
    "Shard": OpType("The rows of one replica or micro-batch.", suits_xla=True),
    "AsPartial": OpType("From replicated to partial: all replicas but the first get zeros.", suits_xla=True),
    "Rearrange": OpType("Puts a sharded axis first for an all-gather, or back afterwards.", suits_xla=True),
    "Renumber": OpType("Indices of a weight's rows, counted within this replica's shard.", suits_xla=True),
    "Stuck": OpType("A change of placement that cannot be made. The partitioner then starts again."),
    # Micro-batches
    "MicroBatch": OpType("The index of the micro-batch, and their number, until `micro_batches` makes its loops."),
    "CountMicroBatches": OpType("The number of micro-batches, and how many of them to run."),
    "Collect": OpType("Sums or joins a value over the micro-batches."),
    # BatchNorm, taken apart
    "BatchMoments": OpType("Each channel's sum, and its sum of squares.", suits_xla=True),
    "BatchStatistics": OpType("Arithmetic on each channel's sums.", suits_xla=True),
    "Normalize": OpType("BatchNorm with given statistics.", suits_xla=True),
    "NormalizeGrad": OpType("Its gradients, with the statistics held fixed.", suits_xla=True),
    "NormalizeInputGrad": OpType("Its complete gradient for the input.", suits_xla=True),
    "LocalBatchNorm": OpType("BatchNorm of one shard in plain ops, for a GPU.", suits_xla=True),
    "LocalBatchNormGrad": OpType("Its gradients.", suits_xla=True),
    # Left by other rewrites
    "Advance": OpType("A random op's key and counter, and its generator's next state.", suits_xla=True),
    "NonFiniteSum": OpType("The sum of a tensor's NaNs and infinities.", suits_xla=True),
    "CheckedIds": OpType("Passes ids on to XLA, and raises for one that is out of range."),
    "SumToShape": OpType("The gradient of a broadcast.", suits_xla=True),
    "Stamp": OpType("Flags with their row's place, so that a maximum finds the last.", suits_xla=True),
    "DenseCross": OpType("The hashed cross of some matrices, row by row."),
    "Unstamp": OpType("The flags again.", suits_xla=True),
    # Speed-ups. Each is one op, so that pacing, recomputation and XLA's clusters do not pull it apart.
    "FlatMatMul": OpType("The product of all rows of a tensor with one matrix.", suits_xla=True),
    "FlatMatMulGrad": OpType("Its gradient for the matrix.", suits_xla=True),
    "FlatBiasAddGrad": OpType("BiasAddGrad of images that are flattened to a matrix.", suits_xla=True),
    "UpdateSlice": OpType("XlaDynamicUpdateSlice, on a kernel of TensorFlow's.", suits_xla=True),
    "ResourceApplyAdamDecay": OpType("Adam's update for a gradient of zero."),
    "TouchedRows": OpType("The table's row for each index, and a number for each distinct row."),
    "RowSums": OpType("The gradient of a table's distinct rows.", suits_xla=True),
    "TableRows": OpType("Those rows of a tensor like the table.", suits_xla=True),
}
COLLECTIVES = frozenset(name for name, each in OWN.items() if each.is_collective)
