"""Turns each inline asm statement into host C++, by its text. An unknown spelling is an error."""

import re

WORDS = {"h": "emu::u16", "r": "emu::u32", "f": "emu::u32", "l": "emu::u64", "d": "emu::u64"}
STRING = r'"(?:[^"\\]|\\.)*"'
SPECIAL_REGISTERS = {
    "%cluster_ctarank": "emu::cluster_rank()",
    "%cluster_ctaid.x": "emu::cluster_rank()",
    "%laneid": "emu::lane()",
}
ORDER = r"(?:\.(?:relaxed|acquire|release|acq_rel))?(?:\.(?:cta|cluster|gpu|sys))?"
LOCAL = r"\.shared(?:::cta)?"
SPACE = r"\.(global|shared|shared::cta|shared::cluster)"
HINTS = r"(?:\.L[12]::\w+)*"
RULES = []


class EmulationError(Exception):
    """The kernel did something that a GPU would not allow, or that the emulator does not know."""


def rule(pattern):
    """Registers a function of the opcode's groups and then the operands, which returns a C++ statement."""

    def register(function):
        RULES.append((re.compile(pattern), function))
        return function

    return register


def plain(pattern, template):
    """Registers a statement in which {0}, {1}, ... are the operands, all of which it must use."""

    def fill(*operands):
        require(len(operands) == len(set(re.findall(r"\{\d}", template))), "wrong number of operands")
        return template.format(*operands)

    rule(pattern)(fill)


def require(condition, message):
    if not condition:
        raise EmulationError(message)


def listed(operand):
    return operand if isinstance(operand, list) else [operand]


def registers(operand):
    return "{" + ", ".join(f"&{each}" for each in listed(operand)) + "}"


def pointer(space, address):
    function = {"global": "global", "shared::cluster": "cluster_shared"}.get(space, "shared")
    return f"emu::{function}({address})"


def type_of(name):
    return f"emu::Type::{name}"


def width_of(name):
    return {"f32": 4, "tf32": 4, "s32": 4, "f16": 2, "bf16": 2}.get(name, 1)


# Arithmetic

for opcode, expression in {
    "ex2": "exp2f(x)",
    "lg2": "log2f(x)",
    "rsqrt": "rsqrtf(x)",
    "sqrt": "sqrtf(x)",
    "rcp": "1 / x",
    "tanh": "tanhf(x)",
}.items():
    plain(rf"{opcode}\.approx(?:\.ftz)?\.f32", f"float x = emu::real({{1}}); {{0}} = emu::word({expression})")
plain(r"selp\.[bsuf](?:16|32|64)", "{0} = {3} ? {1} : {2}")
plain(r"prmt\.b32", "{0} = emu::permute_bytes({1}, {2}, {3})")
plain(r"lop3\.b32", "{0} = emu::lookup_logic({1}, {2}, {3}, {4})")
plain(r"bra(?:\.uni)?", "goto {0}")


@rule(r"(max|min)(\.NaN)?\.f32")
def extreme(name, keeps_nan, result, a, b):
    picked = f"emu::word(f{name}f(x, y))"
    value = f"x != x || y != y ? 0x7FFFFFFF : {picked}" if keeps_nan else picked
    return f"float x = emu::real({a}), y = emu::real({b}); {result} = {value}"


@rule(r"setp\.(eq|ne)\.[bsu](?:16|32|64)")
def compare(relation, result, a, b):
    return f"{result} = {a} {'==' if relation == 'eq' else '!='} {b}"


@rule(r"mov\.[bsuf](16|32|64)")
def move(bits, to, source):
    half = int(bits) // 2
    if isinstance(to, list):
        return f"{to[0]} = {source}; {to[1]} = {source} >> {half}"
    if isinstance(source, list):
        return f"{to} = {source[0]} | (emu::u64){source[1]} << {half}"
    return f"{to} = {source}"


@rule(r"(add|sub|mul|fma)(?:\.rn)?\.(f16|bf16)x2")
def packed_arithmetic(name, kind, result, a, b, c=None):
    one = "0x3C003C00" if kind == "f16" else "0x3F803F80"
    terms = {"add": (a, one, b), "sub": (a, one, f"{b} ^ 0x80008000"), "mul": (a, b, "0x80008000")}
    return f"{result} = emu::packed_fma({type_of(kind)}, {', '.join(terms.get(name, (a, b, c)))})"


@rule(r"cvt(?:\.rn|\.rna(?=.*tf32)|\.rni(?:\.sat)?(?=\.[su]))(\.satfinite)?\.(\w+?)(x2)?\.f32")
def narrow(saturates, kind, is_pair, result, *values):
    require(len(values) == (2 if is_pair else 1), "wrong number of operands")
    require(saturates or not kind.startswith("e"), "a conversion to fp8 needs .satfinite")
    words = [f"emu::encode({type_of(kind)}, emu::real({each}), {int(bool(saturates))})" for each in values]
    # The first operand goes to the upper half.
    return f"{result} = " + f" << {8 * width_of(kind)} | ".join(words)


@rule(r"cvt\.f32\.(f16|bf16)")
def widen(kind, result, value):
    return f"{result} = emu::word(emu::decode({type_of(kind)}, {value}))"


@rule(r"cvt\.rn\.f16x2\.(e4m3|e5m2)x2")
def widen_pair(kind, result, pair):
    low, high = (f"emu::encode(emu::Type::f16, emu::decode({type_of(kind)}, {pair} >> {n}))" for n in (0, 8))
    return f"{result} = {low} | {high} << 16"


# Loads and stores


@rule(rf"ld(?:\.volatile)?{ORDER}{SPACE}(?:\.c[agsv])?(\.nc)?{HINTS}(?:\.v([24]))?\.[buf](8|16|32|64)")
def load(space, non_coherent, count, bits, to, address, _policy=None):
    require(len(listed(to)) == int(count or 1), "wrong number of registers")
    source = f"emu::read_only_global({address})" if non_coherent else pointer(space, address)
    return f"emu::load({registers(to)}, {int(bits) // 8}, sizeof {listed(to)[0]}, {source})"


@rule(rf"st(?:\.volatile)?{ORDER}{SPACE}(?:\.(?:wb|cg|cs|wt))?{HINTS}(?:\.v([24]))?\.[bsuf](8|16|32|64)")
def store(space, count, bits, address, values, _policy=None):
    require(len(listed(values)) == int(count or 1), "wrong number of registers")
    return f"emu::store({registers(values)}, {int(bits) // 8}, {pointer(space, address)})"


@rule(rf"red{ORDER}{SPACE}(?:\.v[24])?\.add(?:\.v[24])?\.([fsu])32")
def reduce(space, kind, address, values):
    sum_type = type_of("f32" if kind == "f" else "s32")
    return f"emu::add({registers(values)}, {sum_type}, {pointer(space, address)})"


@rule(rf"atom{ORDER}{SPACE}\.add\.([fsu])32")
def atomic(space, kind, result, address, value):
    before = f"emu::load({{&{result}}}, 4, 4, {pointer(space, address)})"
    return f"{before}; {reduce(space, kind, address, value)}"


@rule(rf"(ld|st)matrix\.sync\.aligned(?:\.m8n8)?\.x([124])(\.trans)?(?:\.m8n8)?{LOCAL}\.b16")
def move_matrices(direction, count, transposed, first, second):
    held, address = (first, second) if direction == "ld" else (second, first)
    require(len(listed(held)) == int(count), "wrong number of registers")
    return (
        f"emu::move_matrices({registers(held)}, {address}, {int(bool(transposed))}, {int(direction == 'st')})"
    )


@rule(
    r"prefetch\.\S+|prefetchu\.L1|cp\.async\.bulk\.prefetch\.\S+|griddepcontrol\.launch_dependents|createpolicy\.\S+"
)
def hint(*_operands):
    return ""


plain(r"mapa\.shared::cluster\.u32", "{0} = emu::map_to_rank({1}, {2})")
plain(
    r"mapa\.u64",
    "{0} = (emu::u64)emu::cluster_shared(emu::map_to_rank(emu::shared_address((void*){1}), {2}))",
)

# Barriers and fences

plain(r"barrier\.cluster\.arrive(?:\.release|\.relaxed)?(?:\.aligned)?", "emu::cluster_arrive()")
plain(r"barrier\.cluster\.wait(?:\.acquire)?(?:\.aligned)?", "emu::cluster_wait()")
plain(r"fence\.proxy\.async(?:\.shared::(?:cta|cluster))?", "emu::fence_async_proxy()")
plain(r"fence\.mbarrier_init\.release\.cluster|fence\.(?:acq_rel|sc)\.\w+|fence\.proxy\.async\.global", "")
plain(r"griddepcontrol\.wait", "emu::wait_for_earlier_kernel()")
plain(r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32", "emu::set_register_count({0})")
plain(rf"mbarrier\.init{LOCAL}\.b64", "emu::mbarrier_init({0}, {1})")
plain(rf"mbarrier\.expect_tx{ORDER}{LOCAL}\.b64", "emu::mbarrier_expect({0}, {1})")


@rule(r"bar(?:rier)?(?:\.cta)?\.(sync|arrive)(?:\.aligned)?")
def barrier(action, identifier, count="0"):
    return f"emu::named_barrier({identifier}, {count}, {int(action == 'sync')})"


@rule(r"elect\.sync")
def elect(results, mask):
    return f"{results.split('|')[1]} = emu::lane() == __builtin_ctz(emu::ballot((emu::u32){mask}, true))"


@rule(rf"mbarrier\.arrive(\.expect_tx)?{ORDER}\.(shared|shared::cta|shared::cluster)\.b64")
def arrive(expects, space, _state, address, count="1"):
    check = pointer(space, address)
    if expects:
        return f"{check}; emu::mbarrier_expect({address}, {count}); emu::mbarrier_arrive({address}, 1)"
    return f"{check}; emu::mbarrier_arrive({address}, {count})"


@rule(rf"mbarrier\.try_wait\.parity{ORDER}{LOCAL}\.b64")
def try_wait(result, address, parity, _time_hint=None):
    return f"{result} = emu::mbarrier_wait({address}, {parity})"


# Asynchronous copies

plain(r"cp\.async\.commit_group", "emu::copy_commit()")
plain(r"cp\.async\.wait_group", "emu::copy_wait({0})")
plain(r"cp\.async\.wait_all", "emu::copy_commit(); emu::copy_wait(0)")
plain(rf"cp\.async\.mbarrier\.arrive\.noinc{LOCAL}\.b64", "emu::copy_arrive({0})")
plain(r"cp\.async\.bulk\.commit_group", "emu::bulk_commit()")
plain(r"cp\.async\.bulk\.wait_group(?:\.read)?", "emu::bulk_wait({0})")


@rule(rf"cp\.async\.(ca|cg){LOCAL}\.global(?:\.L2::\d+B)?")
def copy(cache, to, source, size, source_size=None):
    legal = f"{size} == 16" if cache == "cg" else f"{size} == 4 || {size} == 8 || {size} == 16"
    return f"static_assert({legal}); emu::copy_async({to}, {source}, {size}, {source_size or size})"


def box(rank, place):
    tensor_map, coordinates = place
    require(len(coordinates) == int(rank), "wrong number of coordinates")
    return f"{tensor_map}, {{{', '.join(f'(int){each}' for each in coordinates)}}}"


@rule(
    r"cp\.async\.bulk\.tensor\.([1-5])d\.shared::(?:cluster|cta)\.global(?:\.tile)?"
    r"\.mbarrier::complete_tx::bytes(\.multicast::cluster)?(?:\.L2::cache_hint)?"
)
def tensor_load(rank, multicasts, to, place, mbarrier, *rest):
    return f"emu::tensor_load({to}, {box(rank, place)}, {mbarrier}, {rest[0] if multicasts else -1})"


plain(
    r"cp\.async\.bulk\.shared::cluster\.shared::cta\.mbarrier::complete_tx::bytes",
    "emu::copy_to_block({0}, {1}, {2}, {3})",
)


@rule(r"st\.async(?:\.weak)?\.shared::cluster\.mbarrier::complete_tx::bytes(?:\.v[24])?\.b32")
def store_async(to, values, mbarrier):
    return f"emu::store_async({registers(values)}, {to}, {mbarrier})"


@rule(r"cp\.async\.bulk\.tensor\.([1-5])d\.global\.shared::cta(?:\.tile)?\.bulk_group(?:\.L2::cache_hint)?")
def tensor_store(rank, place, source, _policy=None):
    return f"emu::tensor_store({box(rank, place)}, {source})"


# Matrix instructions

plain(r"wgmma\.fence\.sync\.aligned", "emu::wgmma_fence()")
plain(r"wgmma\.commit_group\.sync\.aligned", "emu::wgmma_commit()")
plain(r"wgmma\.wait_group\.sync\.aligned", "emu::wgmma_wait({0})")


@rule(r"mma\.sync\.aligned\.m16n8k(\d+)\.row\.col(?:\.satfinite)?\.(f32|f16|s32)\.(\w+)\.(\w+)\.\2")
def mma(k, sum_type, a_type, b_type, *operands):
    b_count = int(k) * width_of(a_type) // 16
    expected = [width_of(sum_type), 2 * b_count, b_count, width_of(sum_type)]
    require([len(each) for each in operands] == expected, f"the register counts must be {expected}")
    return f"emu::mma({', '.join([*map(type_of, (sum_type, a_type, b_type)), *map(registers, operands)])})"


@rule(r"mma\.sync\.aligned\.m16n8k8\.row\.col\.f64\.f64\.f64\.f64")
def mma_f64(*operands):
    require([len(each) for each in operands] == [4, 4, 2, 4], "the register counts must be 4, 4, 2 and 4")
    return f"emu::mma_f64({', '.join(map(registers, operands))})"


@rule(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(\d+)(?:\.satfinite)?\.(f32|f16|s32)\.(\w+)\.(\w+)")
def wgmma(n, k, sum_type, a_type, b_type, sums, a, b, accumulates, *immediates):
    in_registers, width = isinstance(a, list), width_of(a_type)
    require(int(k) * width == 32 and int(n) % 8 == 0 and int(n) <= 256, "no such shape")
    require(len(sums) == int(n) * width_of(sum_type) // 8, "wrong number of accumulators")
    require(not in_registers or len(a) == 4, "A takes four registers")
    names = [] if sum_type == "s32" else ["a_scale", "b_scale"]
    if width == 2:
        names += ["b_transposed"] if in_registers else ["a_transposed", "b_transposed"]
    require(len(immediates) == len(names), f"the last operands must be {names}")
    flags = {"a_scale": "1", "b_scale": "1", "a_transposed": "0", "b_transposed": "0"}
    flags.update(zip(names, immediates, strict=True))
    types = ", ".join(map(type_of, (sum_type, a_type, b_type)))
    fields = f"{n}, {types}, {0 if in_registers else a}, {b}, {accumulates} != 0, {', '.join(flags.values())}"
    return f"emu::wgmma({{{fields}}}, {registers(sums)}, {registers(a) if in_registers else '{}'})"


# Parsing


def split(text, separator):
    """Splits at the separators that are outside all brackets and strings."""
    parts, depth, start = [], 0, 0
    for token in re.finditer(rf"{STRING}|[(\[{{}}\]),:]", text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == separator and depth == 0:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:].strip()]


def parse_operand(text):
    """A register, number or address as a C++ expression; a list for {a, b}; a tuple for [map, {x, y}]."""
    if text[0] not in "{[":
        return text
    parts = [parse_operand(each) for each in split(text[1:-1], ",")]
    if text[0] == "{":
        return parts
    return tuple(parts) if len(parts) > 1 else parts[0]


def translate_instruction(text):
    guard, opcode, rest = re.fullmatch(r"(?:@(!?\w+)\s+)?(\S+)\s*(.*)", text, re.DOTALL).groups()
    if opcode == ".reg":
        kind, names = rest.split(None, 1)
        return f"{'bool' if kind == '.pred' else 'emu::u' + kind[2:]} {names};"
    operands = [parse_operand(each) for each in split(rest, ",") if each]
    for pattern, function in RULES:
        if match := pattern.fullmatch(opcode):
            try:
                return f"if ({guard or 'true'}) {{ {function(*match.groups(), *operands)}; }}"
            except (EmulationError, TypeError) as error:
                raise EmulationError(f"{opcode}: {error}") from None
    raise EmulationError(f"the emulator does not know {opcode}")


def translate_statement(inside):
    """The C++ for what stands between the parentheses of one asm statement."""
    template, outputs, inputs = [*split(inside, ":"), "", ""][:3]
    text = "".join(each[1:-1] for each in re.findall(STRING, template))
    text = re.sub(r"\\[nt]", " ", text).replace("%%", "%")
    if not text.strip():
        return "{}"
    code = []
    operands = [each for each in split(outputs, ",") + split(inputs, ",") if each]
    for number, operand in enumerate(operands):
        mode, letter, value = re.fullmatch(r'"([=+]?)&?(\w)"\s*(\(.*\))', operand, re.DOTALL).groups()
        require(re.search(rf"%{number}\b", text), f"operand {number} is not used in: {text}")
        if letter == "n":
            code.append(f"constexpr long long _{number} = {value};")
        elif mode:
            code.append(f"auto& _{number} = *emu::place<{WORDS[letter]}>({value});")
        else:
            code.append(f"auto _{number} = emu::bits<{WORDS[letter]}>({value});")
    text = re.sub(r"%(\d+)", r"_\1", text)
    text = re.sub(r"\b0[fF]([0-9A-Fa-f]{8})\b", r"0x\1u", text)
    for name, value in SPECIAL_REGISTERS.items():
        text = text.replace(name, value)
    for opening, label, instruction in re.findall(r"\s*(?:([{}])|(\w+):(?!:)|([^;\s][^;]*);)", text):
        code.append(opening or (f"{label}:;" if label else translate_instruction(instruction.strip())))
    require(len(code) > len(operands), f"no instruction ends with a semicolon in: {text}")
    return "{ " + " ".join(code).replace("\n", " ") + " }"


def translate(text):
    """The source with every asm statement replaced, and every line where it was."""
    nested = r"[^()]*"
    for _ in range(4):
        nested = rf"(?:{STRING}|[^()\"]|\({nested}\))*"

    def replacement(match):
        return f"({translate_statement(match[1])})" + "\n" * match[0].count("\n")

    return re.sub(rf"\basm\s*(?:volatile)?\s*\(({nested})\)", replacement, text)
