"""What the jobs of a pool ask of the shared disk."""

from benchmarks import dealers


def test_a_task_costs_no_more_in_a_larger_pool():
    small, large = dealers.simulate(8, 200), dealers.simulate(80, 2000)
    assert large.taken > 0.1
    assert large.operations < 1.25 * small.operations < 10


def test_a_task_costs_no_more_while_most_of_the_pool_is_not_ready():
    small, large = dealers.simulate(8, 64, chains=8), dealers.simulate(30, 900, chains=30)
    assert large.operations < 1.25 * small.operations < 40


def test_a_job_that_lingers_asks_less_and_less():
    assert dealers.linger(0) < dealers.linger(60) < 150
    assert dealers.linger(3600) - dealers.linger(1800) < 1800 / 2
