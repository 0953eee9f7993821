"""Races, and the protocols by which programs avoid them."""

import pytest

pytestmark = pytest.mark.needs("triton", "torch")


def zeros(count):
    import torch

    return torch.zeros(count, dtype=torch.int32)


def counting(count):
    import torch

    return torch.arange(1, count + 1, dtype=torch.int32)


def reason(found):
    return found and found[0]


@pytest.mark.parametrize("step", [-1, 1])
def test_a_load_of_what_another_program_stores_in_either_order(fault, step):
    body = f"x = tl.load(X + (pid + {step} + 4) % 4, (pid + {step} >= 0) & (pid < 3))\n"
    body += "tl.store(OUT + pid, x + 9)"
    assert fault(body, 4, X=counting(4), OUT=zeros(4)) is None
    x = counting(4)
    assert fault(body, 4, X=x, OUT=x) == ("race", body.splitlines()[step > 0])


@pytest.mark.parametrize(
    ("faulty", "sound"),
    [
        # A program's own load must not hide another's.
        (
            "x = tl.load(X)\nif pid == 3: tl.store(X, x + 1)",
            "tl.store(X + pid, tl.load(X + pid) * 2)",
        ),
        ("tl.store(X, pid + 1)", "tl.store(X, 7)\ntl.store(Y + pid, tl.load(X))"),
        ("if pid == 0: tl.store(X, 7)\ntl.store(Y + pid, tl.load(X))", "tl.store(X, tl.load(X))"),
        ("if pid == 0: tl.store(X, 0)\ntl.atomic_add(X, 1)", "tl.atomic_add(X, 1)"),
        ("tl.atomic_add(X, 1)\nif pid == 3: tl.store(X, 0)", "tl.atomic_max(X, pid)"),
        (
            "tl.atomic_add(X, 1)\nif pid == 3: tl.store(Y, tl.load(X))",
            "tl.store(Y + tl.atomic_add(X, 1) - 1, pid + 1)",
        ),
        # An atomic that is merely there protects nothing.
        (
            "tl.atomic_add(Y, 1)\ntl.store(X, tl.load(X) + 1)\ntl.atomic_add(Y, 1)",
            "tl.atomic_add(Y, 1)\ntl.store(X + pid, 9)\ntl.atomic_add(Y, 1)",
        ),
        ("tl.store(X, tl.atomic_add(Y, 1) + 5)", "tl.store(X + pid, tl.atomic_add(Y, 1) + 5)"),
        (
            "p = X\nfor i in range(2):\n    tl.store(p, pid + 5)\n    p = Y + pid",
            "p = X + pid\nfor i in range(2):\n    tl.store(p, pid + 5)\n    p = Y + pid",
        ),
        (
            "p = X + pid\nfor i in range(2):\n    tl.store(p, pid + 5)\n    p = Y",
            "p = X + pid if pid < 2 else Y + pid\ntl.store(p, pid + 5)",
        ),
    ],
)
def test_a_race_and_its_sound_neighbour(fault, faulty, sound):
    assert reason(fault(faulty, 4, X=counting(4), Y=zeros(4))) == "race"
    assert fault(sound, 4, X=counting(4), Y=zeros(4)) is None


LOCKED = """
    lock, count = L + pid % {locks}, L + 4 + pid % 2
    while tl.atomic_cas(lock, 0, 1{acquire}) == 1:
        pass
    total = pid + 1
    if tl.load(count) == 0:
        tl.atomic_xchg(count, 1)
    else:
        total += tl.load(X + pid % 2)
    {early}
    tl.store(X + pid % 2, total)
    tl.debug_barrier()
    {late}
"""
UNLOCK = "tl.atomic_xchg(lock, 0)"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, None),
        ({"acquire": ", sem='acquire'", "late": "tl.atomic_xchg(lock, 0, sem='release')"}, None),
        ({"locks": 4}, "race"),
        ({"early": UNLOCK, "late": ""}, "race"),
        ({"acquire": ", sem='relaxed'"}, "race"),
        ({"late": "tl.atomic_xchg(lock, 0, scope='cta')"}, "race"),
        ({"late": ""}, "never_ends"),
    ],
)
def test_the_lock_of_a_layer_norms_backward(fault, changes, expected):
    body = LOCKED.format_map({"locks": 2, "acquire": "", "early": "", "late": UNLOCK} | changes)
    assert reason(fault(body, 8, X=(x := zeros(2)), L=zeros(6))) == expected
    assert expected or x.tolist() == [1 + 3 + 5 + 7, 2 + 4 + 6 + 8]


@pytest.mark.parametrize(
    "write", ["tl.store(P + pid, pid + 1)", "tl.atomic_add(P, pid + 1, sem='relaxed')"]
)
@pytest.mark.parametrize(("last", "expected"), [(3, None), (2, "race")])
def test_split_k_with_a_counter(fault, write, last, expected):
    body = f"""
        {write}
        if tl.atomic_add(C, 1) == {last}:
            tl.store(OUT, tl.sum(tl.load(P + tl.arange(0, 4))))
            tl.store(C, 0)
    """
    assert reason(fault(body, 4, P=zeros(4), C=zeros(1), OUT=(out := zeros(1)))) == expected
    assert expected or out.item() == 10


@pytest.mark.parametrize("poll", ["tl.atomic_add(F + at, 0)", "tl.load(F + at, volatile=True)"])
@pytest.mark.parametrize("me", ["pid", "7 - pid"])
@pytest.mark.parametrize(("order", "expected"), [("release", None), ("relaxed", "race")])
def test_a_decoupled_look_back(fault, poll, me, order, expected):
    """A flag is 1 when a program's own sum is there, and 2 when its prefix is."""
    body = f"""
        me = {me}
        total = tl.load(X + me)
        tl.store(SUMS + me, total)
        tl.atomic_xchg(F + me, 1, sem='{order}')
        at = me - 1
        while at >= 0:
            flag = 0
            while flag == 0:
                flag = {poll}
            total += tl.load((SUMS if flag == 1 else OUT) + at)
            at = at - 1 if flag == 1 else -1
        tl.store(OUT + me, total)
        tl.atomic_xchg(F + me, 2, sem='{order}')
    """
    x, out = counting(8), zeros(8)
    assert reason(fault(body, 8, X=x, SUMS=zeros(8), F=zeros(8), OUT=out)) == expected
    assert expected or out.tolist() == x.cumsum(0).tolist()


@pytest.mark.parametrize(("barriers", "expected"), [(2, None), (1, "race")])
@pytest.mark.parametrize("idle", ["pass", "tries += 1"])
def test_programs_may_wait_for_later_ones_at_a_barrier(fault, barriers, expected, idle):
    barrier = "tl.atomic_add(C, 1)\nwhile tl.atomic_add(C, 0) < {}: " + idle + "\n"
    body = "tries = 0\ntl.store(X + pid, pid + 1)\n" + barrier.format(3)
    body += "x = tl.load(X + (pid + 1) % 3)\n" + barrier.format(6) * (barriers - 1)
    body += "tl.store(X + pid, x, tries >= 0)"
    assert reason(fault(body, 3, X=(x := zeros(3)), C=zeros(1))) == expected
    assert expected or x.tolist() == [2, 3, 1]


def test_without_raising_a_launch_that_never_ends_is_noted_and_left(jit, launches):
    jit("while tl.atomic_cas(L, 0, 1) == 1: pass", ["L"])[(3,)](zeros(1))
    assert launches.fault.reason == "never_ends"
    assert "program 1 waits for what no program" in launches.fault.detail
