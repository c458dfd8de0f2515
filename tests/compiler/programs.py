"""Generates the source text of random well-typed programs."""

import random

GRAPH = """
graph {
  node v { x: float[5], k: class[3], far: float[7] }
  node w { x: float[3] }
  edge e: v -> v { x: float[2] }
  edge b: w -> v
  global { x: float[2] }
}
"""
WIDTHS = (1, 2, 3, 4, 6, 8, 12, 17)
STRIP_MINED_WIDTHS = (1, 3, 24, 27, 48, 54, 70)
"""CPU kernels loop over rows of most of these widths, with and without a remainder."""
UNARY = (
    "relu({})",
    "tanh({})",
    "sigmoid({})",
    "elu({})",
    "leaky_relu({}, 0.2)",
    "gelu({})",
    "silu({})",
    "softplus({})",
    "(-{})",
    "abs({})",
    "sin({})",
    "cos({})",
    "({} ** 3)",
    "((1 + abs({})) ** 0.7)",
    "({} ** 2)",
    "log(1 + abs({}))",
    "sqrt(1 + abs({}))",
    "exp(tanh({}))",
    "clamp({}, -0.5, 0.5)",
    "softmax({}, axis = -1)",
    "dropout({}, 0.25)",
    "({} * 0.5 + 1)",
)
BINARY = (
    "({} + {})",
    "({} - {})",
    "({} * {})",
    "({} / (1 + abs({})))",
    "maximum({}, {})",
    "minimum({}, {})",
    "((1 + abs({})) ** tanh({}))",
)
REDUCERS = ("sum", "sum", "sum", "mean", "mean", "max", "min", "var")
EDGE_SETS_INTO_V = (
    *("e", "e", "self_loops(e)", "reverse(e)", "undirected(e)", "b", "compose(b, e)"),
    "kept",
)
OFFSET_DIFFERENCES = (
    "v.far[{0}.src] - v.far[{0}.dst]",
    "concat(v.far[{0}.dst] - v.far[{0}.src], v.x[{0}.dst])",
    "-v.far[{0}.dst] + v.far[{0}.src] + linear(v.x, 7)[{0}.dst]",
)
"""`v.far` may have a large offset.

`v.far` is read only in differences between neighbours, so it may be NaN on an isolated node.
"""


class ProgramGenerator:
    """A `domain` is `v`, `w`, `global`, or an edge set expression."""

    def __init__(self, seed, widths=WIDTHS):
        self.random, self.widths = random.Random(seed), widths
        self.variables = {
            "v": [("v.x", 5)],
            "w": [("w.x", 3)],
            "global": [("global.x", 2)],
            "e": [("e.x", 2)],
        }

    def generate_program(self):
        lines = ["r = e.x[0]", "kept = select(e, r > 0)"]
        for index in range(self.random.randint(2, 4)):
            domain = self.random.choice(("v", "v", "v", "e", "global"))
            width = self.random.choice(self.widths)
            value = (
                self.generate_message_pass(width, 3)
                if domain == "v"
                else self.generate_expression(domain, width, 3)
            )
            lines.append(f"h{index} = tanh(on({value}, {domain}))")
            self.variables[domain] += [(f"h{index}", width)] * 2
        lines.append(f"output last = h{index}")
        lines.append(f"output nodes = {self.generate_message_pass(3, 2)}")
        return GRAPH + "model Random {\n" + "\n".join(lines) + "\n}\n"

    def generate_expression(self, domain, width, depth):
        if depth == 0:
            return self.generate_leaf(domain, width)
        choose, other_width = self.random.choice, self.random.choice(self.widths)

        def generate_operand(size=width):
            return self.generate_expression(domain, size, depth - 1)

        productions = [
            lambda: choose(UNARY).format(generate_operand()),
            lambda: choose(BINARY).format(
                generate_operand(), generate_operand(choose((width, width, 1)))
            ),
            lambda: choose(BINARY[:3]).format(
                generate_operand(), generate_operand(choose((width, 1)))
            ),
            lambda: f"linear({generate_operand(other_width)}, {width})",
            lambda: (
                f"mlp(concat({generate_operand(other_width)}, {generate_operand()}),"
                f" [{other_width}, {width}])"
            ),
            lambda: (
                f"linear(concat({generate_operand()}, {generate_operand(other_width)}), {width})"
            ),
            lambda: f"({generate_operand()} {choose('+*')} param([{width}]))",
            lambda: (
                f"where({generate_operand(1)} > 0.1, {generate_operand()}, {generate_operand()})"
            ),
            lambda: f"{generate_operand(width + 2)}[1:{width + 1}]",
            lambda: (
                f"{choose(('sum', 'max', 'mean'))}"
                f"(reshape({generate_operand(2 * width)}, [{width}, 2]))"
            ),
            lambda: self.generate_cross_domain_expression(domain, width, depth),
            lambda: self.generate_cross_domain_expression(domain, width, depth),
            lambda: self.generate_leaf(domain, width),
        ]
        return choose(productions)()

    def generate_cross_domain_expression(self, domain, width, depth):
        choose = self.random.choice
        if domain == "v":
            return self.generate_message_pass(width, depth - 1)
        if domain == "global":
            source_domain = choose(("v", "e"))
            value = self.generate_expression(source_domain, width, depth - 1)
            return f"pool({value}, {choose(REDUCERS)})"
        if domain == "w":
            return self.generate_leaf(domain, width)
        if self.random.random() < 0.3:
            scores = self.generate_expression(domain, choose((1, width)), depth - 1)
            weights = f"softmax({scores}, per = {domain}.{choose(('dst', 'dst', 'src'))})"
            return f"({weights} * {self.generate_expression(domain, width, depth - 1)})"
        return self.generate_endpoint_gather(domain, width, depth - 1)

    def generate_endpoint_gather(self, edges, width, depth):
        endpoint = self.random.choice(("src", "src", "dst"))
        nodes = "w" if endpoint == "src" and "b" in edges else "v"
        value = f"({self.generate_expression(nodes, width, depth)})[{edges}.{endpoint}]"
        if endpoint == "dst" and self.random.random() < 0.4:
            # Infinite on nodes with no incoming edge.
            return f"({value} * rsqrt(degree({edges}))[{edges}.dst])"
        if endpoint == "src" and self.random.random() < 0.2:
            return f"({value} / degree(reverse({edges}))[{edges}.src])"
        return value

    def generate_message_pass(self, width, depth):
        choose = self.random.choice
        edges = choose(EDGE_SETS_INTO_V)
        if width % 2 == 0 and self.random.random() < 0.4:
            heads = f"reshape({self.generate_expression(edges, width, depth)}, [2, -1])"
            score = f"dot(tanh({heads}), param([2, {width // 2}]))"
            value = self.generate_endpoint_gather(edges, width, 0)
            message = f"softmax({score}, per = dst) * reshape({value}, [2, -1])"
            return f"flatten(pass {edges} {{ message {message} aggregate sum }})"
        message = self.generate_expression(edges, width, depth)
        return f"pass {edges} {{ message {message} aggregate {choose(REDUCERS)} }}"

    def generate_leaf(self, domain, width):
        random_value, kind = self.random.random(), self.random.random()
        if domain == "kept" and kind < 0.3:
            # NaN on the unselected edges, so the `pass` body must run on selected edges only.
            return f"on(linear(sqrt(r + 0.01), {width}), kept)"
        if domain == "e" and kind > 0.9:
            return f"param([3, {width}])[v.k[e.src]]"
        if domain in EDGE_SETS_INTO_V and "b" not in domain and 0.7 < kind < 0.9:
            return f"linear({self.random.choice(OFFSET_DIFFERENCES).format(domain)}, {width})"
        if domain not in ("v", "w", "global") and (domain != "e" or random_value < 0.7):
            return self.generate_endpoint_gather(domain, width, 0)
        if domain == "v" and random_value < 0.1:
            return f"embed(v.k, {width})"
        if domain in ("v", "e") and random_value > 0.92:
            return f"on({self.generate_leaf('global', width)}, {domain})"
        name, size = self.random.choice(self.variables[domain])
        return name if size == width else f"linear({name}, {width})"
