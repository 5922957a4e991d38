import random

import pytest

import colofunc as cf
from colofunc.schedules import Action, Costs, Schedule, build, check
from colofunc.schedules.named import NAMED
from colofunc.schedules.timeline import timeline


def parsed(*rows):
    """One stage a rank, as in "F0 B0"."""
    return Schedule([(word[0], rank, int(word[1:])) for word in row.split()] for rank, row in enumerate(rows))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["F0 F1 B0 B1", "F0 B0 F1"], "B1 of stage 1 is missing"),
        (["F0 B0 W0", "F0 B0"], "W0 of stage 1 is missing"),
        (["F0 W0"], "B0 of stage 0 is missing"),
        (["B0"], "F0 of stage 0 is missing"),
        (["F0 F2"], "F1 of stage 0 is missing"),
        (["F0 B0", "F0 F0 B0"], "F0 of stage 1 is there 2 times"),
        (["F0 F1 B0 B1", "F1 F0 B0 B1"], "F1 of stage 1 comes before F0"),
        (["F0 W0 B0"], "rank 0 waits at W0 of stage 0 for B0 of stage 0"),
        (["F0", ""], "no actions for rank 1"),
        ([], "no actions for rank 0"),
    ],
)
def test_a_fault_is_named(rows, message):
    with pytest.raises(cf.Error, match=message):
        check(parsed(*rows))


def test_a_deadlock_names_its_cycle_alone():
    with pytest.raises(cf.Error, match="deadlocks") as caught:
        check(parsed("F0 F1 B0 B1", "F0 B0 F1 B1", "F0 F1 B0 B1"))
    assert str(caught.value).splitlines()[1:-1] == [
        "  rank 1 waits at B0 of stage 1 for B0 of stage 2, on rank 2",
        "  rank 2 waits at F1 of stage 2 for F1 of stage 1, on rank 1",
    ]


def test_each_stage_has_one_rank():
    with pytest.raises(cf.Error, match=r"stage 0 is on ranks \[0, 1\]"):
        check(Schedule([[("F", 0, 0)], [("B", 0, 0)]]))
    with pytest.raises(cf.Error, match=r"stage 1 is on no rank"):
        check(Schedule([[("F", 0, 0)], [("F", 2, 0)]]))


def finishes_on_unbuffered_links(schedule, times):
    """Each rank posts its messages in the order of their senders' ends, and blocks on each until its peer posts it."""
    posts = [[] for _ in schedule.rows]
    for action in sorted(times, key=lambda action: (times[action][1], action)):
        fed = action.stage + {"F": 1, "B": -1, "W": 0}[action.kind]
        if 0 <= fed < len(schedule.placement):
            ends = schedule.placement[action.stage], schedule.placement[fed]
            assert fed == action.stage or times[action._replace(stage=fed)][0] >= times[action][1]
            for rank in ends if ends[0] != ends[1] else ():
                posts[rank].append((*ends, action))
    while heads := [row[0] for rank, row in enumerate(posts) if row and row[0][0] == rank and posts[row[0][1]]]:
        # There are no tags: a send meets whichever receive from that rank is posted.
        met = [head for head in heads if posts[head[1]][0][:2] == head[:2]]
        if not met:
            break
        for sender, receiver, _ in met:
            assert posts[sender].pop(0) == posts[receiver].pop(0)
    return not any(posts)


def random_schedule(draw):
    ranks, microbatches, kinds = draw.randint(1, 4), draw.randint(1, 5), draw.choice(["F", "FB", "FBW"])
    placement = [*range(ranks), *(draw.randrange(ranks) for _ in range(draw.randint(0, 4)))]
    draw.shuffle(placement)
    stages = len(placement)
    done, rows = {(kind, stage): 0 for kind in kinds for stage in range(stages)}, [[] for _ in range(ranks)]

    def fed(kind, stage):
        back = ("B", stage + 1) if stage + 1 < stages else ("F", stage)
        return done.get({"F": ("F", stage - 1), "B": back, "W": ("B", stage)}[kind], microbatches)

    while ready := [stream for stream, count in done.items() if count < fed(*stream)]:
        stream = draw.choice(ready)
        rows[placement[stream[1]]].append((*stream, done[stream]))
        done[stream] += 1
    return Schedule(rows)


def test_what_passes_runs_without_tags_or_buffers():
    named = [build(name, ranks=p, microbatches=m) for name in NAMED for p, m in ((2, 5), (4, 3), (4, 9))]
    for schedule in [*named, *(random_schedule(random.Random(seed)) for seed in range(100))]:
        for costs in (None, Costs(3, 0, 0.5, link=0.2), Costs(0, 0, 0)):
            times = timeline(schedule, costs)
            assert all(end > start for start, end in times.values())
            assert all(list(row) == sorted(row, key=times.get) for row in schedule.rows)
            assert finishes_on_unbuffered_links(schedule, times)


def test_the_default_times_suit_the_schedule():
    assert timeline(parsed("F0 B0"))[Action("B", 0, 0)] == (1, 3)
    assert list(timeline(parsed("F0 B0 W0")).values()) == [(0, 1), (1, 2), (2, 3)]
    assert {end - start for start, end in timeline(build("zb-v", ranks=3, microbatches=4)).values()} == {1}
