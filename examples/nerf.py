"""Learns a scene from 100 pictures as a neural radiance field (NeRF), and renders new views.

A coarse network finds the surfaces along each ray, and a fine one gets more samples there.
Writes nerf.png, with each held-out view beside its rendering; that needs Pillow.

Usage: python nerf.py [STEPS PIXELS_PER_SIDE]
"""

import sys

import numpy as np
from PIL import Image

from stackwise import fastmath, models, optimizers, tune_allocator
from stackwise import layers as tl
from stackwise.fastmath import numpy as fnp
from stackwise.supervised import EvalTask, Loop, TrainTask, lr_schedules

tune_allocator()
steps, size = map(int, sys.argv[1:] or (5000, 80))
random = np.random.default_rng(0)
NEAR, FAR = 2.4, 5.6  # The scene lies between these distances from any camera.
SOLIDS = [  # Whether it is a ball or a box, its centre, its half widths and its colour.
    (False, (0, 0, -0.5), (1.1, 1.1, 0.06), (0.8, 0.8, 0.7)),
    (False, (0.45, -0.5, -0.14), (0.3, 0.3, 0.3), (0.1, 0.3, 0.9)),
    (False, (-0.6, -0.5, 0.11), (0.12, 0.12, 0.55), (0.9, 0.7, 0.1)),
    (True, (-0.2, 0.35, 0.01), 0.45, (0.9, 0.1, 0.1)),
    (True, (0.65, 0.5, -0.19), 0.25, (0.1, 0.7, 0.2)),
    (True, (0.45, -0.5, 0.36), 0.2, (0.7, 0.2, 0.8)),
]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def camera_rays(turn, tilt, size):
    """Returns each pixel's ray, `[size, size, 6]`: the eye, and then a direction."""
    back = np.array([np.cos(turn) * np.cos(tilt), np.sin(turn) * np.cos(tilt), np.sin(tilt)])
    right = unit(np.cross([0, 0, 1], back))
    offsets = 0.6 * ((np.arange(size)[:, None] + 0.5) / size - 0.5)
    directions = unit(offsets * right + offsets[:, None] * np.cross(right, back) - back)
    return np.concatenate(np.broadcast_arrays(4 * back - [0, 0, 0.2], directions), -1)


def ray_traced(rays):
    """Returns the true colours: glossy solids on a chequered board, against white."""
    eyes, directions = rays[..., :3], rays[..., 3:]
    colours, nearest, sun = np.ones_like(eyes), np.inf, unit(np.array([1, -2, 3]))
    for i, (is_ball, centre, half, colour) in enumerate(SOLIDS):
        p, d = (eyes - centre) / half, directions / half  # Here the solid spans -1 to 1.
        if is_ball:
            middle = -np.vecdot(p, d) / np.vecdot(d, d)
            room = 1 - np.sum((p + middle[..., None] * d) ** 2, -1)
            enters, leaves = (middle + s * half * np.sqrt(room.clip(0)) for s in (-1, 1))
        else:
            enters, leaves = ((-np.sign(d) - p) / d).max(-1), ((np.sign(d) - p) / d).min(-1)
        points = p + enters[..., None] * d
        normals = points if is_ball else np.trunc(points * 1.0001)
        paint = 1 - 0.5 * (i == 0) * (np.floor(2.99 * points[..., :2]).sum(-1) % 2)
        light = paint * (0.4 + 0.6 * (normals @ sun).clip(0))
        gloss = 0.6 * is_ball * np.vecdot(normals, unit(sun - directions)).clip(0, 1) ** 30
        is_seen = (enters < leaves) & (enters < nearest)
        colours[is_seen] = (light[..., None] * colour + gloss[..., None])[is_seen].clip(0, 1)
        nearest = np.where(is_seen, enters, nearest)
    return colours


def photographs(cameras):
    """Returns rays, colours and loss weights, `[views, pixels, ...]`. A pixel has four samples."""
    rays = np.float32([camera_rays(*camera, size).reshape(-1, 6) for camera in cameras])
    large = np.float32([ray_traced(camera_rays(*camera, 2 * size)) for camera in cameras])
    colours = large.reshape(-1, size, 2, size, 2, 3).mean((2, 4)).reshape(-1, size**2, 3)
    return rays, colours, np.ones_like(rays[..., 0])


class Strata(tl.Layer):
    """Gives each ray a number in each of `n` equal parts of 0 to 1: random, or else the middle."""

    def __init__(self, n, mode="train"):
        super().__init__()
        self.n, self.mode = n, mode

    def forward(self, rays):
        shape = len(rays), self.n
        within = fastmath.random.uniform(self.rng, shape) if self.mode == "train" else 0.5
        return fnp.broadcast_to((fnp.arange(self.n) + within) / self.n, shape)


def encoded(rays, depths):
    """Returns the waves of each sample's position, and its direction. Depths go from 0 to 1."""
    eyes, directions = rays[:, None, :3], rays[:, None, 3:]
    points = eyes + (NEAR + (FAR - NEAR) * depths[..., None]) * directions
    angles = fnp.concatenate([points * 2**octave for octave in range(6)], -1)
    waves = fnp.concatenate([fnp.sin(angles), fnp.cos(angles)], -1)
    return waves, fnp.broadcast_to(directions, points.shape)


def composited(densities, colours, depths):
    """Returns each ray's colour, and the share of it that comes from each sample."""
    thickness = 30 * densities[..., 0] * fnp.diff(depths, append=1.0)
    shares = fnp.exp(thickness - fnp.cumsum(thickness, -1)) * (1 - fnp.exp(-thickness))
    return 1 + fnp.sum(shares[..., None] * (colours - 1), 1), shares


def resampled(quantiles, shares, depths):
    """Adds depths where the shares are large, by inverting their cumulative distribution."""
    # A surface may lie in the part before the sample that finds it.
    odds = shares + fnp.pad(shares[:, 1:], [(0, 0), (0, 1)]) + 1e-3
    odds = (odds / fnp.sum(odds, -1, keepdims=True))[:, None]
    passed = fnp.clip((quantiles[..., None] - fnp.cumsum(odds, -1)) / odds + 1, 0, 1)
    return fnp.sort(fnp.concatenate([depths, fnp.mean(passed, -1)], -1))


def Render(widths):
    """Maps `(rays, depths)` to `(colours, shares)`. Only the colour depends on the direction."""
    density = [tl.Dense(1), tl.Fn("StartNearlyEmpty", lambda x: x - 3), tl.Softplus()]
    colour = [tl.Concatenate(), models.MLP((32, 3), flatten=False), tl.Sigmoid()]
    trunk = models.MLP(widths, out_activation=True, flatten=False)
    field = [tl.Fn("Encode", encoded, n_out=2), trunk, tl.Branch(density, colour)]
    return tl.Serial(tl.Select([0, 1, 1]), field, tl.Fn("Composite", composited, n_out=2))


model = tl.Serial(  # The comments show the stack.
    tl.Branch([], Strata(24)),  # rays, depths
    tl.Branch(Strata(24), Render([64] * 2), tl.Select([0, 1])),  # quantiles, coarse, shares, ...
    tl.Select([0, 2, 4, 3, 1]),  # quantiles, shares, depths, rays, coarse
    [tl.Fn("Resample", resampled), tl.StopGradient(), tl.Swap()],  # rays, more depths, coarse
    [Render([64] * 4), tl.Select([0, 2])],  # fine, coarse
)
fine_error, coarse_error = ([tl.Select([i, 2, 3]), tl.L2Loss()] for i in (0, 1))
loss = tl.Serial(tl.Branch(fine_error, coarse_error), tl.Add())
decibels = tl.Fn("Decibels", lambda error: -10 * fnp.log10(error))
metrics = [tl.Serial(error, decibels) for error in (fine_error, coarse_error)]


def batches(photos):
    while True:
        views, pixels = random.integers(photos[0].shape[:2], size=(256, 2)).T
        yield tuple(array[views, pixels] for array in photos)


cameras = random.uniform([0, 0.2], [2 * np.pi, 1.1], (108, 2))
training, held_out = photographs(cameras[:100]), photographs(cameras[100:])
schedule = lr_schedules.warmup_cosine(steps // 20, 0.01, steps)
task = TrainTask(batches(training), loss, optimizers.AdamW(), schedule, steps // 2)
evaluation = EvalTask(list(zip(*held_out, strict=True)), metrics, ["fine", "coarse"], None)
loop = Loop(model, task, eval_tasks=evaluation, random_seed=0)
loop.run(steps)

render, (rays, truth, _) = tl.Accelerate(loop.eval_model), held_out
rendered = np.array([render(view)[0] for view in rays])
pairs = np.concatenate([x.reshape(-1, size, size, 3) for x in (truth, rendered)], 2)
picture = np.hstack([np.vstack(column) for column in np.split(pairs, 2)])
Image.fromarray(np.uint8(np.round(255 * picture))).save("nerf.png")
is_solid = (truth < 1).any(-1)
on_solids = decibels(np.mean((rendered - truth)[is_solid] ** 2))
print(f"Held-out PSNR: {loop.metrics['eval/fine']:.1f} dB, and {on_solids:.1f} dB on the solids.")
print(f"{1 - is_solid.mean():.0%} of the pixels are background.")
