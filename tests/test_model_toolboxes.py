"""Models from QuantEcon, pymdptoolbox and mdpsolver match those packages or closed forms."""

import io

import mdptoolbox.example
import mdptoolbox.mdp
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from quantecon.markov import DiscreteDP, random_discrete_dp

import cmdpfast as cf
from cmdpfast import Model


def solve_state_values(model, discount):
    """The optimal value of each state, from an initial distribution with full support."""
    problem = cf.Problem(model, cf.Discounted(discount), maximize="reward")
    return cf.evaluate(problem, cf.solve(problem, rtol=1e-11).policy).state_values


def build_uniform_distribution(states):
    return np.full(states, 1 / states)


def approx_tightly(expected):
    return pytest.approx(np.asarray(expected), rel=1e-10)


def build_growth_ddp():
    """The optimal growth example of QuantEcon's lectures: keep up to 5 of a stock of up to 15."""
    stock, savings, next_stock = np.ogrid[:16, :6, :16]
    reward = np.where(savings <= stock, np.abs(stock - savings) ** 0.5, -np.inf)[..., 0]
    return DiscreteDP(
        reward, ((savings <= next_stock) & (next_stock <= savings + 10)) / 11 + 0 * stock, 0.9
    )


def build_puterman_ddp():
    # The forbidden pair's row is not a distribution.
    return DiscreteDP([[5, 10], [-1, -np.inf]], [[(0.5, 0.5), (0, 1)], [(0, 1), (7, np.nan)]], 0.95)


def test_putermans_example_has_its_published_values():
    model = Model.from_quantecon(
        build_puterman_ddp(),
        initial=build_uniform_distribution(2),
        signals={"cost": [[1, 2], [3, 4]]},
    )
    assert solve_state_values(model, 0.95) == approx_tightly([-60 / 7, -20])
    assert model.signals["cost"].tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize(
    "make",
    [
        build_growth_ddp,
        lambda: build_growth_ddp().to_sa_pair_form(sparse=True),
        lambda: random_discrete_dp(30, 4, 0.97, k=3, sa_pair=True, random_state=1),
    ],
)
def test_quantecons_values(make):
    ddp = make()
    model = Model.from_quantecon(ddp, initial=build_uniform_distribution(ddp.num_states))
    assert solve_state_values(model, ddp.beta) == approx_tightly(ddp.solve("policy_iteration").v)


@pytest.mark.parametrize("form", [np.array, sp.csr_matrix])
def test_pairs_that_quantecon_has_sorted(form):
    order = {"s_indices": [1, 0, 0], "a_indices": [4, 9, 2]}
    ddp = DiscreteDP([-1.0, 10, 5], form([(0, 1), (0, 1), (0.5, 0.5)]), 0.95, **order)
    with pytest.raises(TypeError, match="sorts its pairs"):
        Model.from_quantecon(ddp, initial=0, signals={"cost": [1, 2, 3]})
    with pytest.raises(ValueError, match="permutation of the DiscreteDP's pairs"):
        Model.from_quantecon(ddp, initial=0, **order | {"a_indices": [4, 9, 9]})
    model = Model.from_quantecon(
        ddp, initial=build_uniform_distribution(2), signals={"cost": [1, 2, 3]}, **order
    )
    assert model.action.tolist() == [4, 9, 2]
    assert [signal.tolist() for signal in model.signals.values()] == [[-1, 10, 5], [1, 2, 3]]
    assert solve_state_values(model, 0.95) == approx_tightly([-60 / 7, -20])


def solve_with_mdptoolbox(transitions, reward):
    solver = mdptoolbox.mdp.PolicyIteration(transitions, reward, 0.9)
    solver.run()
    return solver.V


@pytest.mark.parametrize("sparse", [False, True])
def test_the_forest_has_its_published_values(sparse):
    model = Model.from_mdptoolbox(
        *mdptoolbox.example.forest(is_sparse=sparse), initial=build_uniform_distribution(3)
    )
    assert solve_state_values(model, 0.9) == approx_tightly([26.244, 29.484, 33.484])


@pytest.mark.parametrize(
    "example", [mdptoolbox.example.small(), mdptoolbox.example.forest(50, 9, 3, 0.02)]
)
def test_pymdptoolboxs_examples(example):
    model = Model.from_mdptoolbox(*example, initial=build_uniform_distribution(len(example[1])))
    assert solve_state_values(model, 0.9) == approx_tightly(solve_with_mdptoolbox(*example))


def to_object_array(matrices):
    array = np.empty(len(matrices), object)
    array[:] = list(matrices)
    return array


def to_csr_list(matrices):
    return [sp.csr_matrix(matrix) for matrix in matrices]


@pytest.mark.parametrize("actions", [2, 4])  # with 4, only the number of axes tells shapes apart
@pytest.mark.parametrize(
    "form",
    [np.array, tuple, to_object_array, to_csr_list, lambda m: to_object_array(to_csr_list(m))],
)
def test_each_of_pymdptoolboxs_forms(actions, form):
    rng = np.random.default_rng(actions)
    transitions = rng.dirichlet(np.ones(4), (actions, 4))
    for shape in (4,), (4, actions), (actions, 4, 4):
        reward = rng.random(shape)
        input_reward = form(reward) if len(shape) == 3 else reward
        model = Model.from_mdptoolbox(
            form(transitions),
            input_reward,
            initial=build_uniform_distribution(4),
            signals={"cost": input_reward},
        )
        if shape == (actions,):  # which pymdptoolbox itself mistakes for a list of matrices
            reward = np.tile(reward, (actions, 1)).T
        assert solve_state_values(model, 0.9) == approx_tightly(
            solve_with_mdptoolbox(transitions, reward)
        )
        assert model.signals["cost"].tolist() == model.signals["reward"].tolist()


def test_a_vector_of_rewards_for_each_action_is_rejected():
    transitions, reward = mdptoolbox.example.forest()
    for vectors in list(reward.T), to_object_array(reward.T):
        with pytest.raises(ValueError, match="reads ambiguously"):
            Model.from_mdptoolbox(transitions, vectors, initial=0)


REWARDS = [{"rewards": [[5.0, 10.0], [-1.0]]}]
REWARDS += [{"rewardsElementwise": [[0, 0, 5.0], [0, 1, 10.0], [1, 0, -1.0]]}]
TRANSITIONS = [
    {"tranMatWithZeros": [[[0.5, 0.5], [0.0, 1.0]], [[0.0, 1.0]]]},
    {"tranMatElementwise": [[0, 0, 0, 0.5], [0, 0, 1, 0.5], [0, 1, 1, 1.0], [1, 0, 1, 1.0]]},
    {"tranMatProbs": [[[0.5, 0.5], [1.0]], [[1.0]]], "tranMatColumns": [[[0, 1], [1]], [[1]]]},
]


@pytest.mark.parametrize("rewards", REWARDS)
@pytest.mark.parametrize("transitions", TRANSITIONS)
def test_mdpsolvers_forms(rewards, transitions):
    (reward_values,) = rewards.values()
    model = Model.from_mdpsolver(
        **rewards,
        **transitions,
        initial=build_uniform_distribution(2),
        signals={"again": reward_values},
    )
    # v1 = -1 / (1 - 0.95), and v0 = 5 + 0.95 (v0 + v1) / 2, which exceeds 10 + 0.95 v1.
    assert solve_state_values(model, 0.95) == approx_tightly([-60 / 7, -20])
    assert model.signals["again"].tolist() == [5, 10, -1]


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        (REWARDS[0], TypeError, "takes rewards="),
        (REWARDS[0] | REWARDS[1] | TRANSITIONS[0], TypeError, "takes rewards="),
        (REWARDS[0] | TRANSITIONS[0] | {"discount": 0.9}, TypeError, "cf.Discounted"),
        ({"rewards": [5, 10, -1]} | TRANSITIONS[0], TypeError, "must be a nested list"),
        ({"rewards": [[5], [-1]]} | TRANSITIONS[0], ValueError, "2 values, but there are 3 pairs"),
        ({"rewards": [[5], [10, -1]]} | TRANSITIONS[0], ValueError, "state 1, action 1, which has"),
        ({"rewardsElementwise": [[0, 1, 2]] * 2} | TRANSITIONS[0], ValueError, "more than once"),
        (REWARDS[0] | {"tranMatElementwise": [[0, 0, 1]]}, ValueError, "expected rows"),
        (REWARDS[0] | {"tranMatElementwise": [[0, 0, -1, 1]]}, ValueError, "the id -1"),
        (REWARDS[0] | {"tranMatElementwise": [[0, 0, 2e9, 1]]}, ValueError, "in only 1 rows"),
        (
            REWARDS[0] | TRANSITIONS[2] | {"tranMatColumns": [[[0], [1]]]},
            ValueError,
            "equal lengths",
        ),
        (REWARDS[0] | TRANSITIONS[0] | {"signals": {"reward": []}}, ValueError, "rename"),
    ],
)
def test_bad_lists(arrays, error, message):
    with pytest.raises(error, match=message):
        Model.from_mdpsolver(**arrays, initial=0)


def solve_value(model):
    return cf.solve(cf.Problem(model, cf.Discounted(0.9), maximize="reward")).value


def build_labelled_ddp(form, state_values, action_values):
    transitions = np.array([np.eye(2), np.eye(2)])
    ddp = DiscreteDP(
        np.diag([1.0, 3.0]),
        transitions,
        0.5,
        state_values=state_values,
        action_values=action_values,
    )
    return ddp if form == "product" else ddp.to_sa_pair_form(sparse=form == "sparse pairs")


@pytest.mark.parametrize("form", ["product", "pairs", "sparse pairs"])
@pytest.mark.parametrize(
    ("states", "actions"),
    [
        (("poor", "rich"), ("spend", "save")),
        ((0.5, 2.5), (-1, 1)),
        (((0, 1), (1, 0)), (("a", "b"), ("b", "a"))),
    ],
)
def test_quantecon_labels_are_kept(form, states, actions):
    ddp = build_labelled_ddp(form, states, actions)
    for initial in 1, states[1]:
        model = Model.from_quantecon(ddp, initial=initial)
        assert (model.state_labels, model.action_labels) == (states, actions)
        assert_array_equal(model.initial, [0, 1])
    policy = cf.solve(cf.Problem(model, cf.Discounted(0.5), maximize="reward")).policy
    assert policy.start().act(states[1]) == actions[ddp.solve().sigma[1]]


def test_quantecon_state_value_takes_precedence_over_index():
    model = Model.from_quantecon(build_labelled_ddp("product", [1, 2], None), initial=1)
    assert_array_equal(model.initial, [1, 0])
    assert model.action_labels is None


def test_quantecon_values_that_repeat_are_no_labels():
    model = Model.from_quantecon(build_labelled_ddp("product", [5, 5], ["a", "b"]), initial=1)
    assert (model.state_labels, model.action_labels) == (None, ("a", "b"))


ZERO_ROW_P = np.array([[[0, 1.0], [0, 1]], [[1, 0], [0, 0]]])


def list_sparse(array):
    return [sp.csr_array(matrix) for matrix in array]


def list_with_explicit_zeros(array):
    return [sp.coo_array((matrix.ravel(), np.indices((2, 2)).reshape(2, -1))) for matrix in array]


@pytest.mark.parametrize("convert_p", [np.array, list_sparse, list_with_explicit_zeros])
@pytest.mark.parametrize("convert_r", [np.array, list_sparse])
@pytest.mark.parametrize("last_row", [[-np.inf, -np.inf], [0, -np.inf]])
def test_zero_row_with_infinite_outcome_reward_is_forbidden(convert_p, convert_r, last_row):
    rewards = np.array([[[0, -1.0], [0, -1]], [[-2, 0], last_row]])
    model = Model.from_mdptoolbox(convert_p(ZERO_ROW_P), convert_r(rewards), initial=0)
    assert_array_equal(model.allowed, [True, True, True, False])
    assert solve_value(model) == pytest.approx(-10)


def test_zero_row_is_forbidden_in_other_constructors():
    rewards = cf.per_outcome([[2.0], [-np.inf]])
    pairs = {"state": [0, 0], "action": [0, 1], "initial": 0}
    models = [
        Model.from_pairs([[1], [0]], signals={"reward": signal}, **pairs)
        for signal in (rewards, cf.per_step([rewards, [1, -np.inf]]))
    ]
    table = {0: {0: [(1.0, 0, 2.0, False)], 1: [(0.0, 0, -np.inf, False)]}}
    models.append(Model.from_gymnasium(table, initial=0))
    for model in models:
        assert_array_equal(model.allowed, [True, False])


def test_zero_row_with_finite_outcome_rewards_is_rejected():
    rewards = np.where(ZERO_ROW_P > 0, 1, -np.inf)
    rewards[1, 1] = 0
    with pytest.raises(ValueError, match="state 1, action 1 sum to 0"):
        Model.from_mdptoolbox(ZERO_ROW_P, rewards, initial=0)


def load_matlab_cell(matrices, shape, **options):
    cell = np.empty(shape, object)
    for index, matrix in enumerate(matrices):
        cell.flat[index] = matrix
    file = io.BytesIO()
    scipy.io.savemat(file, {"cell": cell})
    return scipy.io.loadmat(io.BytesIO(file.getvalue()), **options)["cell"]


@pytest.mark.parametrize("shape", [(1, 2), (2, 1)])
@pytest.mark.parametrize("convert", [sp.csc_array, np.array])
@pytest.mark.parametrize("squeeze", [False, True])
def test_matlab_cell_of_matrices_is_read(shape, convert, squeeze):
    matrices = [np.eye(3), np.roll(np.eye(3), 1, axis=1)]
    by_outcome = [np.diag([0.0, 1, 0]), np.zeros((3, 3))]
    transitions, rewards = (
        load_matlab_cell(map(convert, each), shape, spmatrix=False, squeeze_me=squeeze)
        for each in (matrices, by_outcome)
    )
    signals = {"reward": cf.per_outcome(rewards)}
    models = [
        Model.from_mdptoolbox(transitions, np.array([[0.0, 0], [1, 0], [0, 0]]), initial=0),
        Model.from_mdptoolbox(transitions, rewards, initial=0),
        Model.from_arrays(transitions, order="action-state-next", signals=signals, initial=0),
    ]
    assert list(map(solve_value, models)) == pytest.approx([9] * 3)


@pytest.mark.parametrize("shape", [(1, 3), (3, 1)])
@pytest.mark.parametrize("action_count", [1, 2, 3])
def test_matlab_vector_is_a_reward_per_state(shape, action_count):
    reward = np.reshape([1.0, 2, 3], shape)
    model = Model.from_mdptoolbox([np.eye(3)] * action_count, reward, initial=0)
    assert model.signals["reward"].tolist() == np.repeat([1, 2, 3], action_count).tolist()
