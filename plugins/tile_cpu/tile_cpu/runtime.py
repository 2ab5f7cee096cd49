"""What the threads of a launch share, and the functions with which they take blocks and wait for one another.

A kernel's entry takes a table with a pointer to each field of the header, and then to each argument. Exported
kernels have that convention built in, so the header cannot change.
"""

from __future__ import annotations

from tilelang_core import ir

HEADER = ("next_block", "next_worker", "failure", "arrivals", "x", "y", "z", "chunk", "arena", "arena_step")
"""Adjacent 64-bit fields. `failure` points to the message of the first assertion that failed."""

PAUSE = ir.Operation("pause")
PREFETCH = ir.Operation(
    "fetch_ahead",
    definition="""\
define void @fetch_ahead(ptr %line) {
  call void @llvm.prefetch.p0(ptr %line, i32 0, i32 2, i32 1)  ; data to read, as far as the second level
  ret void
}""",
)
WAITS = "; Blocks wait for one another in "
"""Starts the line that names a kernel whose blocks must run at once."""


def _field(name: str) -> str:
    return f"  %{name}_field = getelementptr i64, ptr %launch, i64 {HEADER.index(name)}"


def _read(name: str) -> str:
    return f"{_field(name)}\n  %{name} = load i64, ptr %{name}_field"


def entry(name: str, setup: str, arguments: str) -> str:
    """Runs chunks of blocks until none is left. `setup` may use `%table` and `%memory`, and `arguments` the indices."""
    return f"""\
define void @{name}.worker(ptr %table) {{
entry:
  %launch = load ptr, ptr %table
{chr(10).join(map(_read, HEADER[HEADER.index("x") :]))}
{chr(10).join(map(_field, ("next_block", "next_worker")))}
  %worker = atomicrmw add ptr %next_worker_field, i64 1 monotonic
  %distance = mul i64 %worker, %arena_step
  %own = add i64 %arena, %distance
  %memory = inttoptr i64 %own to ptr
  %plane = mul i64 %x, %y
  %blocks = mul i64 %plane, %z
{setup}
  br label %take
take:
  %first = atomicrmw add ptr %next_block_field, i64 %chunk monotonic
  %chunk_end = add i64 %first, %chunk
  %end = call i64 @llvm.smin.i64(i64 %chunk_end, i64 %blocks)
  %any = icmp slt i64 %first, %blocks
  br i1 %any, label %run, label %done
run:
  %block = phi i64 [%first, %take], [%next, %run]
  %line = udiv i64 %block, %x
  %block_x = urem i64 %block, %x
  %block_y = urem i64 %line, %y
  %block_z = udiv i64 %line, %y
  call void @{name}.block({arguments})
  %next = add i64 %block, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %run, label %take
done:
  ret void
}}"""


FAIL = f"""\
define void @fail(ptr %launch, ptr %message) {{
{_field("failure")}
  cmpxchg ptr %failure_field, ptr null, ptr %message monotonic monotonic
  ret void
}}"""

YIELD = f"""\
declare i32 @sched_yield()

; Lets other blocks run. It returns false once one has failed, since that one may never do what is waited for.
define i1 @yield(ptr %launch) {{
  call i32 @sched_yield()
{_field("failure")}
  %failure = load atomic i64, ptr %failure_field monotonic, align 8
  %healthy = icmp eq i64 %failure, 0
  ret i1 %healthy
}}"""

SYNC_GRID = f"""\
define i1 @sync_grid(ptr %launch) {{
entry:
{chr(10).join(map(_read, "xyz"))}
{_field("arrivals")}
  %plane = mul i64 %x, %y
  %blocks = mul i64 %plane, %z
  %ticket = atomicrmw add ptr %arrivals_field, i64 1 acq_rel
  %round = udiv i64 %ticket, %blocks
  br label %look
look:
  %arrivals = load atomic i64, ptr %arrivals_field acquire, align 8
  %rounds = udiv i64 %arrivals, %blocks
  %open = icmp ugt i64 %rounds, %round
  br i1 %open, label %done, label %wait
wait:
  %healthy = call i1 @yield(ptr %launch)
  br i1 %healthy, label %look, label %done
done:
  ret i1 %open
}}"""

PRINT = "declare i32 @printf(ptr, ...)\ndeclare i32 @fflush(ptr)"
