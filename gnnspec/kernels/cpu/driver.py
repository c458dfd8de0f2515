"""The routines that all CPU kernels share: the loop over tiles, which interprets a kernel's steps,
memory management within a partition, and the CSR sort."""

from llvmlite import ir

from gnnspec.kernels.cpu.frame import HEADER, LOCALS, Frame
from gnnspec.kernels.cpu.integers import (
    I64,
    Integer,
    Variable,
    iterate_range,
    load_int64,
    make_integer,
    repeat_while,
    select_integer,
    select_larger,
    select_smaller,
    store_int32,
    store_int64,
)
from gnnspec.kernels.cpu.rows import accumulate, load
from gnnspec.kernels.cpu.target import BLOCK_ROWS, CACHE_LINE_BYTES
from gnnspec.kernels.cpu.vectors import fill_zeros

FUNCTION_TYPE = ir.FunctionType(I64, [I64])
"""Every routine and loop nest takes the address of its int64 arguments."""


def run_partitions(table: Integer) -> None:
    """Each thread claims partitions of equal cost until none remains, and tiles them."""
    builder = table.builder
    header = Frame(table - 8 * len(LOCALS))
    counter = header.get_address("next_partition").to_pointer(I64)

    def acquire_partition() -> Integer:
        return Integer(builder, builder.atomic_rmw("add", counter, I64(1), "monotonic"))

    partition = Variable(acquire_partition())
    with repeat_while(builder, lambda: partition.load().compare("<", header["partition_count"])):
        frame = Frame(header["scratch"] + partition.load() * header["scratch_size"])
        fill_zeros(frame.address, 8 * len(LOCALS))
        for position in iterate_range(make_integer(builder, 1), header["field_count"]):
            store_int64(frame.get_address(HEADER[0]), position, load_int64(table, position))
        frame["frame"], frame["partition"] = frame.address, partition.load()
        frame["cursor"] = frame.address + frame["frame_bytes"]
        _run_program(frame, frame["partition_program"])
        _run_tiles(frame)
        partition.store(acquire_partition())


def _run_tiles(frame: Frame) -> None:
    builder, cursor, row_count = frame.address.builder, frame["cursor"], frame["row_count"]
    zero, total_cost = make_integer(builder, 0), _compute_cost(frame, row_count)
    frame["last_row"], end = (
        _find_row_by_cost(frame, total_cost * k // frame["partition_count"], zero, row_count)
        for k in (frame["partition"], frame["partition"] + 1)
    )
    with repeat_while(builder, lambda: frame["last_row"].compare("<", end)):
        first = frame["last_row"]
        cost = _compute_cost(frame, first) + frame["tile_bytes"]
        count = _find_row_by_cost(frame, cost, first, end) - first
        # A matrix product computes full blocks of rows, so the tile should have no partial one.
        block_count = count // BLOCK_ROWS
        rounded_count = select_integer(block_count, block_count * BLOCK_ROWS, count)
        frame["tile_rows"] = select_integer(end - first - count, rounded_count, count)
        frame["first_row"], frame["last_row"] = first, first + frame["tile_rows"]
        frame["first_edge"] = _count_edges(frame, first)
        frame["tile_edges"] = _count_edges(frame, frame["last_row"]) - frame["first_edge"]
        frame["cursor"], frame["stream_count"], frame["stream_position"] = cursor, 0, 0
        _run_program(frame, frame["tile_program"])


def _run_program(frame: Frame, program: Integer) -> None:
    builder, operands = program.builder, frame.address + frame["operands_offset"]
    zero, next_step = make_integer(builder, 0), Variable(program + 8)
    for _ in iterate_range(zero, load_int64(program, 0)):
        step = next_step.load()
        function, result_index, operand_count = (load_int64(step, k) for k in range(3))
        for position in iterate_range(zero, operand_count):
            index, addend = (load_int64(step, position * 2 + k) for k in (3, 4))
            store_int64(operands, position, load_int64(frame.address, index) + addend)
        result = builder.call(function.to_pointer(FUNCTION_TYPE), [operands.value])
        store_int64(frame.address, result_index, Integer(builder, result))
        next_step.store(step + operand_count * 16 + 24)


def _count_edges(frame: Frame, row_count: Integer) -> Integer:
    """The edges of the first `row_count` rows."""
    offset = frame["offsets"] + row_count * 8
    return load_int64(select_integer(frame["edge_count"], offset, frame.get_address("zero")), 0)


def _compute_cost(frame: Frame, row_count: Integer) -> Integer:
    """The bytes accessed by the first `row_count` rows and their edges."""
    return row_count * frame["row_bytes"] + _count_edges(frame, row_count) * frame["edge_bytes"]


def _find_row_by_cost(frame: Frame, cost: Integer, start: Integer, stop: Integer) -> Integer:
    builder, low, high = cost.builder, Variable(start), Variable(stop)
    with repeat_while(builder, lambda: low.load().compare("<", high.load())):
        middle = (low.load() + high.load()) // 2
        with builder.if_else(_compute_cost(frame, middle).compare("<", cost)) as (below, above):
            with below:
                low.store(middle + 1)
            with above:
                high.store(middle)
    return low.load()


def reserve_bytes(frame: Integer, byte_count: Integer) -> Integer:
    """Allocates from the partition's scratch memory, until the end of the partition or tile."""
    fields = Frame(frame)
    address = fields["cursor"]
    fields["cursor"] = address + ((byte_count + (CACHE_LINE_BYTES - 1)) & -CACHE_LINE_BYTES)
    return address


def reserve_buffer(
    frame: Integer, first: Integer, count: Integer, stride: Integer, tensor: Integer
) -> Integer:
    """The base address for global row or edge indices: `tensor`, or scratch memory if it is 0."""
    return select_integer(tensor, tensor, reserve_bytes(frame, count * stride) - first * stride)


def queue_prefetch(
    frame: Integer,
    tensor: Integer,
    stride: Integer,
    row_bytes: Integer,
    first: Integer,
    count: Integer,
) -> None:
    """Queues the next tile's rows of `tensor` for prefetching, unless the address is 0."""
    fields = Frame(frame)
    with frame.builder.if_then(tensor.compare("!=", 0)):
        stream = fields.get_address("stream0_start") + fields["stream_count"] * 16
        start = tensor + (first + count) * stride
        end = start + count * select_smaller(stride, row_bytes)
        for position, address in enumerate((start, end, frame, frame)):
            store_int64(stream, position, address)
        fields["stream_count"] += 1


def clear_accumulator(frame: Integer, result: Integer, byte_count: Integer) -> Integer:
    """Partition 0 accumulates directly into `result`, and other partitions into copies."""
    address = select_integer(Frame(frame)["partition"], reserve_bytes(frame, byte_count), result)
    fill_zeros(address, byte_count)
    return address


def merge_accumulator(frame: Integer, result: Integer, byte_count: Integer) -> None:
    """Adds one partition's slice of every copy to `result`, in a deterministic order."""
    fields, line_count = Frame(frame), byte_count // CACHE_LINE_BYTES
    partition, partition_count = fields["partition"], fields["partition_count"]
    start, stop = (
        line_count * k // partition_count * CACHE_LINE_BYTES for k in (partition, partition + 1)
    )
    tail = select_integer(partition, byte_count, line_count * CACHE_LINE_BYTES)
    local_copy = reserve_bytes(frame, byte_count)
    for copy in iterate_range(make_integer(frame.builder, 1), partition_count):
        source = local_copy + (copy - partition) * fields["scratch_size"]
        for offset in iterate_range(start, stop, CACHE_LINE_BYTES):
            accumulate(result + offset, load(source + offset, CACHE_LINE_BYTES // 4))
        for offset in iterate_range(tail, byte_count, 4):
            accumulate(result + offset, load(source + offset, 1))


def sort_by_segment(
    table: Integer,
    count: Integer,
    group_count: Integer,
    positions: Integer,
    order: Integer,
    offsets: Integer,
) -> None:
    """A stable counting sort. It writes the largest segment's size to `table[0]`."""
    zero = make_integer(table.builder, 0)
    fill_zeros(offsets, (group_count + 1) * 8)
    for row in iterate_range(zero, count):
        group = load_int64(positions, row)
        store_int64(offsets, group, load_int64(offsets, group) + 1)
    end, max_size = Variable(zero), Variable(zero)
    for group in iterate_range(zero, group_count + 1):
        size = load_int64(offsets, group)
        max_size.store(select_larger(size, max_size.load()))
        end.store(end.load() + size)
        store_int64(offsets, group, end.load())
    for rows_after in iterate_range(zero, count):
        row = count - rows_after - 1
        group = load_int64(positions, row)
        store_int64(offsets, group, slot := load_int64(offsets, group) - 1)
        store_int64(order, slot, row)
    store_int64(table, 0, max_size.load())


def permute_positions(count: Integer, positions: Integer, order: Integer, result: Integer) -> None:
    for slot in iterate_range(make_integer(count.builder, 0), count):
        store_int32(result, slot, load_int64(positions, load_int64(order, slot)))
