"""The tool that the example agent and the example MCP server both offer."""

import ast
import operator

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculator(expression: str) -> str:
    """Computes + - * / on whole numbers."""

    def value_of(node):
        if isinstance(node, ast.BinOp):
            return OPERATORS[type(node.op)](value_of(node.left), value_of(node.right))
        return float(node.value)

    return f"{value_of(ast.parse(expression.strip(), mode='eval').body):.15g}"
