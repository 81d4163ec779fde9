from hypothesis import given
from hypothesis import strategies as st

from torchspill.memory.schedule.planner import make_plan, prefetch_bytes
from torchspill.memory.schedule.schedule import Access, Schedule, Step
from torchspill.memory.stateful.blocks import Mode

MODES = {"r": Mode.READ, "w": Mode.WRITE, "o": Mode.OVERWRITE, "f": Mode.FREE}
SIZE = 8


def schedule_of(text):
    """ "rA+wB oC" is a step that reads A and writes B, then one that overwrites C."""
    steps = [[Access(part[1], SIZE, MODES[part[0]]) for part in step.split("+")] for step in text.split()]
    return Schedule([Step("op", tuple(accesses)) for accesses in steps])


schedules = st.lists(
    st.dictionaries(st.sampled_from("ABCDEFGH"), st.sampled_from("rwof"), min_size=1, max_size=3),
    min_size=1,
    max_size=30,
).map(lambda steps: schedule_of(" ".join("+".join(m + role for role, m in step.items()) for step in steps)))


def test_what_is_needed_last_is_written_back_first():
    plan = make_plan(schedule_of("oA oB oC oD oE rE fE rD fD rC fC rB fB rA fA"), 4 * SIZE)
    assert plan.spills
    assert plan.write_back == {0: {"A"}, 1: {"B"}, 2: {"C"}}


def test_what_dies_first_is_never_written():
    assert not make_plan(schedule_of("oA rA fA oB rB fB oC rC fC"), SIZE).spills


def test_only_the_last_of_several_writes_is_written_back():
    plan = make_plan(schedule_of("wA wA wA rB rC"), 2 * SIZE)
    assert plan.write_back == {2: {"A"}}


def test_next_use_runs_into_the_next_lap():
    schedule = schedule_of("rA rB rA rC")
    assert [schedule.next_use("A", after) for after in (-1, 0, 2)] == [0, 2, 4]
    assert schedule.next_use("Z", 0) is None


def test_locates_the_nearest_like_step():
    schedule = schedule_of("rA rB rC rD rA")
    assert [schedule.locate("op", "A", expected) for expected in range(5)] == [0, 0, 4, 4, 4]
    assert schedule.locate("other", "A", 0) is None


@given(schedules, st.integers(1, 20 * SIZE))
def test_horizon_is_the_nearest_that_fills_the_window(schedule, budget):
    def nbytes(first, last):
        ahead = [a for at in range(first, last + 1) for a in schedule[at].accesses if a.mode is not Mode.FREE]
        return SIZE * len({access.role for access in ahead})

    for position, horizon in enumerate(make_plan(schedule, budget).horizon):
        lap = range(position, position + len(schedule))
        full = (last for last in lap if nbytes(position + 1, last) >= prefetch_bytes(budget))
        assert horizon == next(full, lap[-1])


@given(schedules, st.integers(1, 10 * SIZE))
def test_write_backs_follow_writes_and_only_under_pressure(schedule, budget):
    plan = make_plan(schedule, budget)
    assert plan == make_plan(schedule, budget)
    if budget >= SIZE * len(schedule.uses):
        assert not plan.spills and not plan.write_back
    for position, roles in plan.write_back.items():
        assert roles <= {
            a.role for a in schedule[position].accesses if a.mode in (Mode.WRITE, Mode.OVERWRITE)
        }
