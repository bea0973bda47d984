"""Swings up Gymnasium's pendulum with soft actor-critic (Haarnoja et al., 2018).

Three losses share an actor, an ensemble of critics and a temperature. Each loss is a layer, and has
an optimizer that trains only one of the three. The comments show the stack, with its top first.

Usage: python soft_actor_critic.py [STEPS] [SEED]    (after `pip install gymnasium`)
"""

import sys

import gymnasium
import numpy as np

from stackwise import fastmath, models, optimizers, shapes
from stackwise import layers as tl
from stackwise.fastmath import numpy as fnp

steps = int(sys.argv[1]) if sys.argv[1:] else 6000
seed = int(sys.argv[2]) if sys.argv[2:] else 0
N_RANDOM_STEPS, BATCH_SIZE, LEARNING_RATE, DISCOUNT = 500, 128, 0.003, 0.99
MAX_TORQUE, N_ACTIONS = 2.0, 1  # The agent's actions lie between -1 and 1.
TARGET_ENTROPY = -N_ACTIONS


class SquashedGaussian(tl.Layer):
    """Maps `(mean, log_std)` to an action `tanh(mean + std * noise)` and its log-density.

    In eval mode there is no noise.
    """

    def __init__(self, mode="train"):
        super().__init__(n_in=2, n_out=2)
        self.mode = mode

    def forward(self, inputs):
        mean, log_std = inputs[0], fnp.clip(inputs[1], -10, 2)
        noise = fastmath.random.normal(self.rng, mean.shape) if self.mode == "train" else 0.0
        x = mean + fnp.exp(log_std) * noise
        log_gaussian = -0.5 * noise**2 - log_std - 0.5 * fnp.log(2 * fnp.pi)
        log_slope = 2 * (fnp.log(2) - fnp.logaddexp(x, -x))  # A stable log(1 - tanh(x)**2).
        return fnp.tanh(x), fnp.sum(log_gaussian - log_slope, axis=-1)


# state -> action, log_prob
actor = tl.Serial(models.MLP((64, 64, 2 * N_ACTIONS)), tl.Split(), SquashedGaussian(), name="Actor")
# state, action -> q [batch, 2]
critics = tl.Serial(
    tl.Concatenate(), tl.Ensemble(lambda: models.MLP((64, 64, 1)), 2), tl.Flatten(), name="Critics"
)
# The same with a moving average of the weights, which each call in training updates.
target_critics = tl.MomentumEncoder(critics, momentum=0.99)
# Nothing -> temperature
temperature = tl.Serial(
    tl.Weights(lambda shape, rng: fnp.zeros(shape)), tl.Exp(), name="Temperature"
)


def soft_value(q_functions):
    """Maps a state to `min(q) - temperature * log_prob`, for an action that the actor draws."""
    return tl.Serial(
        tl.Branch([], actor),  # state, action, log_prob
        q_functions,
        tl.Min(),  # q, log_prob
        temperature,  # temperature, q, log_prob
        tl.Fn("SoftValue", lambda temperature, q, log_prob: q - temperature * log_prob),
    )


def bellman_error(q, reward, goes_on, next_value):
    target = reward + DISCOUNT * goes_on * next_value
    return fnp.mean((q - target[:, None]) ** 2)


def entropy_error(temperature, log_prob):
    """Lowers the temperature while the entropy is above its target, and raises it otherwise."""
    return fnp.log(temperature) * (-fnp.mean(log_prob) - TARGET_ENTROPY)


# Each maps `(state, action, reward, goes_on, next_state)` to the loss of the part that it names.
losses = {
    "Critics": tl.Serial(
        tl.Parallel(critics, [], [], soft_value(target_critics)),  # q, reward, goes_on, next_value
        tl.Fn("BellmanError", bellman_error),
    ),
    "Actor": tl.Serial(tl.Select([0], n_in=5), soft_value(critics), tl.Mean(), tl.Negate()),
    "Temperature": tl.Serial(
        tl.Select([0], n_in=5),
        actor,
        tl.Drop(),  # log_prob
        temperature,
        tl.Fn("EntropyError", entropy_error),
    ),
}


def returns(seeds):
    """Plays an episode for each seed, all at once and without noise."""
    pendulums = gymnasium.make_vec("Pendulum-v1", len(seeds))
    policy = tl.Accelerate(actor.with_mode("eval"))
    states, totals = pendulums.reset(seed=list(seeds))[0], 0.0
    for _ in range(pendulums.spec.max_episode_steps):
        states, rewards, *_ = pendulums.step(MAX_TORQUE * np.asarray(policy(states)[0]))
        totals += rewards
    return totals


pendulum, random = gymnasium.make("Pendulum-v1"), np.random.default_rng(seed)
state, _ = pendulum.reset(seed=seed)
columns = [state.shape, (N_ACTIONS,), (), (), state.shape]
replay = tuple(np.zeros((steps, *shape), np.float32) for shape in columns)

init_key, acting_key, *keys = fastmath.random.split(fastmath.random.get_prng(seed), 5)
tl.Branch(*losses.values()).init(shapes.signature(replay), rng=init_key)  # Shared layers only once.
# A `Partition` leaves alone what it does not pick. So the actor's gradient flows through the
# critics without changing them, and no loss needs a `StopGradient`.
trainers = [
    optimizers.Trainer(loss, optimizers.Partition({f"*.{part}": optimizers.Adam(LEARNING_RATE)}))
    for part, loss in losses.items()
]
explore = tl.Accelerate(actor)

for step in range(steps):
    if step < N_RANDOM_STEPS:
        action = random.uniform(-1, 1, N_ACTIONS)
    else:
        rows = random.integers(step, size=BATCH_SIZE)
        batch = tuple(column[rows] for column in replay)
        for trainer, key in zip(trainers, keys, strict=True):
            trainer.one_step(batch, key, step - N_RANDOM_STEPS)
        actions, _ = explore(state[None], rng=fastmath.random.fold_in(acting_key, step))
        action = np.asarray(actions)[0]
    next_state, reward, has_ended, is_out_of_time, _ = pendulum.step(MAX_TORQUE * action)
    # A state in which only the time ran out still has a future, so it keeps its value.
    for column, x in zip(replay, (state, action, reward, not has_ended, next_state), strict=True):
        column[step] = x
    state = pendulum.reset()[0] if has_ended or is_out_of_time else next_state
    if (step + 1) % 1000 == 0:
        score = returns(range(1000, 1010)).mean()
        print(f"Step {step + 1}: return {score:.0f}, temperature {temperature(()):.3f}")

test_returns = returns(range(2000, 2100))
print(f"Return in 100 new episodes: {test_returns.mean():.1f}, the worst {test_returns.min():.1f}.")
