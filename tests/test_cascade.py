import itertools

import numpy as np
import pytest
from scipy.stats import norm

from hoi_jax.config import InferenceConfig
from hoi_jax.inference.cascade import cascade, compatibility
from hoi_jax.structures import Regions, Terms
from hoi_jax.vocabulary import Role, Vocabulary

VOCABULARY = Vocabulary(
    ("person", "knife", "cake"),
    ("smile", "cut", "look"),
    (Role("cut", "instr", ("knife",)), Role("cut", "obj", ("cake", "knife")), Role("look", "obj")),
)


def random_terms(rng, hidden):
    count = rng.integers(9)
    labels, valid = rng.integers(3, size=10), np.arange(10) < count
    is_person = valid & (labels == 0)
    persons = np.argsort(~is_person, kind="stable")[:8]
    uniform = lambda *shape: rng.random(shape, np.float32)  # noqa: E731
    found = Regions(np.zeros((10, 4)), uniform(10), labels, valid)
    return Terms(
        found,
        persons,
        is_person[persons],
        uniform(8, 3),
        uniform(8, 10, 3),
        3 - 9 * uniform(8, 10, 3),
        uniform(8, 3) / 9 if hidden else None,
    )


def slow_cascade(terms, config):
    found, triplets = terms.detections, {}
    for slot, human in enumerate(terms.persons[terms.person_valid]):
        for verb in range(3):
            triplets[human, verb, -1, -1] = found.scores[human] * terms.actions[slot, verb]
        for number, role in enumerate(VOCABULARY.roles):
            rivals = {} if terms.hidden is None else {None: [(terms.hidden[slot, number], -1)]}
            for box in np.flatnonzero(found.valid):
                name = VOCABULARY.objects[found.labels[box]]
                if box != human and (not config.allowed_only or name in (role.objects or [name])):
                    g = compatibility(terms.log_density[slot, box, number], config.sigma)
                    score = found.scores[box] * terms.interactions[slot, box, number] * g
                    rivals.setdefault(name if config.per_class else None, []).append((score, box))
            for group in rivals.values():
                for score, box in sorted(group, reverse=True)[: config.targets]:
                    triplets[human, VOCABULARY.verbs.index(role.verb), number, box] = found.scores[human] * score
    return triplets


@pytest.mark.parametrize(
    ("allowed", "per_class", "targets", "hidden"),
    list(itertools.product((True, False), (True, False), (1, 2), (True, False))),
)
def test_the_cascade_equals_the_loop(allowed, per_class, targets, hidden):
    config = InferenceConfig(sigma=0.7, allowed_only=allowed, per_class=per_class, targets=targets)
    for seed in range(20):
        terms = random_terms(np.random.default_rng(seed), hidden)
        *keys, scores = cascade(terms, VOCABULARY, config)
        wanted = slow_cascade(terms, config)
        assert len(scores) == len(wanted)
        assert dict(zip(zip(*keys, strict=True), scores, strict=True)) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("sigma", [0.3, 1.0])
def test_the_gaussians_compatibility_is_equation_2(sigma):
    error = np.array([[0, 0, 0, 0], [0.1, -0.4, 0.2, 0.3]])
    assert compatibility(norm.logpdf(error, scale=0.3).sum(1), sigma) == pytest.approx(
        [1, np.exp(-0.3 / (2 * sigma**2))]
    )
