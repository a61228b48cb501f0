"""Matrix products, and linear algebra on stacks of matrices."""

from tfpar.compiler.ir.graph import Node
from tfpar.compiler.spmd.rules.base import Rule, rule
from tfpar.compiler.spmd.rules.signatures import define, parse


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def product(node: Node) -> Rule | None:
    left = "km" if node.attr("transpose_a") or node.attr("adj_x") else "mk"
    right = "nk" if node.attr("transpose_b") or node.attr("adj_y") else "kn"
    return parse(node, f"...{left}, ...{right} -> ...mn", combine="sum", is_heavy=True)


@rule("Einsum")
def einsum(node: Node) -> Rule | None:
    equation = node.attr("equation")
    letters = dict.fromkeys(letter for letter in equation if letter not in ".,->")
    if len(letters) > 26:
        return None
    # Capitals mean something else in a signature.
    small = equation.translate({ord(letter): ord("a") + index for index, letter in enumerate(letters)})
    return parse(node, small, combine="sum", is_heavy=True, needs_rows=True)


define("MatrixSolve MatrixTriangularSolve", "...MM, ...MK -> ...MK")
define("Cholesky MatrixInverse MatrixSquareRoot MatrixBandPart", "...MN -> ...MN")
define("CholeskyGrad", "...MN, ...MN -> ...MN")
define("MatrixDeterminant", "...__ -> ...")
define("LogMatrixDeterminant", "...__ -> ..., ...")
define("Qr", "...__ -> ...__, ...__")
define("Cross", "...K, ...K -> ...K")


@rule("MatrixDiagV3 MatrixDiagPartV3 MatrixSetDiagV3")
def diagonal(node: Node) -> Rule | None:
    offsets = node.inputs[2 if node.type == "MatrixSetDiagV3" else 1].constants()
    if not offsets or len(set(offsets)) > 1:
        return None
    texts = {"MatrixDiagV3": "..._ -> ...__", "MatrixDiagPartV3": "...__ -> ..._"}
    return parse(node, texts.get(node.type, "...MN, ..._ -> ...MN"))
