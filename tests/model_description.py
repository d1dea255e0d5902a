"""A model as plain values in its own labels, for comparing ways of building it."""

import numpy as np


def describe_outcomes(model):
    """{(state, action): sorted [(next state, probability, each signal's value, ...)]}."""
    dynamics, by_pair = model._dynamics, {}
    for row in np.flatnonzero(~model.terminal[dynamics.row_to_state]):
        by_pair[model._get_state_id(dynamics.row_to_state[row]), model._get_action_id(row)] = (
            sorted(
                (
                    (
                        model._get_state_id(dynamics.successors[entry]),
                        float(dynamics.probabilities[entry]),
                        *(
                            float(s.expected[row] if s.outcomes is None else s.outcomes[entry])
                            for s in model._signals.values()
                        ),
                    )
                    for entry in range(*dynamics.row_ptr[row : row + 2])
                ),
                key=repr,
            )
        )
    return by_pair


def describe_model(model):
    """All public properties of the model, including their order."""
    arrays = model.state, model.action, model.initial, model.terminal
    return (
        describe_outcomes(model),
        [array.tolist() for array in arrays],
        repr((model.state_labels, model.action_labels, list(model.signals))),
        {name: mask.tolist() for name, mask in model.sets.items()},
    )


def describe_row(model, row):
    state = model._dynamics.row_to_state[row]
    return f"state {model._get_state_id(state)!r}, action {model._get_action_id(row)!r}"
