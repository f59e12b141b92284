"""Draw the manual's gallery: python scripts/gallery.py --out docs/gallery."""

import jax
import numpy as np
from common import arguments
from sklearn.datasets import load_wine

import reluode
from reluode import datasets, plot

args = arguments(__doc__, "gallery")
args.out.mkdir(exist_ok=True)
steps, seven, cloud = 25 if args.quick else 3000, datasets.seven_points(), datasets.cloud()
shear = reluode.classify(*seven, "shear", angle=0)
spirals = datasets.spirals(jax.random.key(0), 600)
trained = reluode.train(*spirals, key=0, steps=steps, validation=0.2)

figure, axes = plot.panels(3)
for action, ax in zip(("shear", "contraction", "expansion"), axes, strict=True):
    plot.basic_actions(action, ax=ax)
plot.save(figure, args.out / "actions.png")

figure, axes = plot.panels(2, 2)
plot.trajectories(shear, *seven, layer=3, ax=axes[0]).set_title("After 4 of 7 shears")
plot.coordinate(shear, *seven, ax=axes[1]).set_title("Each layer lands one more point")
plot.control_over_time(shear, ax=axes[2]).set_title("The control")
plot.profile(shear, *seven, ax=axes[3]).set_title("Its displacement profile")
plot.save(figure, args.out / "shear.png")
plot.animate(shear, *seven, out=args.out / "shear.gif", frames=3 if args.quick else 57)

figure, axes = plot.panels(3)
midpoint = reluode.classify(*cloud, knots="midpoint", angle=60)
plot.regions(midpoint, *cloud, ax=axes[0]).set_title("Midpoint shear, 72 layers")
plot.regions(reluode.classify(*cloud), *cloud, ax=axes[1]).set_title(
    "The default construction, 1 layer"
)
plot.regions(trained, *spirals, ax=axes[2]).set_title("Trained: 8 layers of width 32")
plot.save(figure, args.out / "regions.png")

wine = load_wine(as_frame=True)
model = reluode.classify(wine.data, wine.target)
figure, axes = plot.panels(2, 2)
plot.trajectories(model, wine.data, wine.target, ax=axes[0]).set_title("Wine, d = 13: paths")
plot.regions(model, wine.data, wine.target, ax=axes[1]).set_title("Wine: a slice of the regions")
layer = (np.array([[1, 0.4], [-0.3, 1]]), np.array([0.1, 0.2]))
plot.collapse(layer, ax=axes[2])
plot.collapse(layer, after=True, ax=axes[3])
plot.save(figure, args.out / "views.png")

figure, axes = plot.panels(2, 2)
plot.history(trained, ax=axes[0]).set_title("Training on two spirals")
grid = {"learning_rate": [0.001, 0.005, 0.02], "key": range(3)}
plot.sweep_curves(
    reluode.sweep(*spirals, grid=grid, steps=steps // 4, noise=0), ax=axes[1]
).set_title("A sweep")
point = np.linspace(0, 1, 5)
for name, factor in (("right", 1), ("1% off", 1.01)):
    check = reluode.check_gradient(lambda v: jax.numpy.exp(v).sum(), point, factor * np.exp(point))
    plot.taylor_slope(check, name=name, ax=axes[2]).set_title("Gradient check")
points = np.random.default_rng(0).uniform(-1, 1, (50, 2))
for name, fields in (
    ("five fields", reluode.five_fields(2)),
    ("two fields", reluode.two_fields(2)),
):
    rank = reluode.hormander_rank(fields, points)
    plot.rank_growth(rank, name=name, generators=len(fields), ax=axes[3]).set_title(
        "Rank at 50 points"
    )
plot.save(figure, args.out / "curves.png")

rows = 400 if args.quick else 20_000
points = reluode.datasets.LAWS["checkerboard"].sample(0, rows)
density = reluode.fit_density(points, refine=not args.quick)
figure, axes = plot.panels(2)
plot.density(density, points, ax=axes[0])
plot.samples(density, points, ax=axes[1])
plot.save(figure, args.out / "density.png")
plot.animate_density(
    density, points[:2000], out=args.out / "mass.gif", frames=3 if args.quick else 50
)
