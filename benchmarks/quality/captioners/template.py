"""Template: choose objects, classify them to a sentence frame, and fill in their names.

The frames are captions with their names taken out, where Ortiz, Wolff and Lapata (2015) use dependency parses.
"""

from collections import Counter, defaultdict

import numpy as np

from benchmarks.quality.captioners.choosing import classifier, describe, grounded, selector, tuned

FRAMES = 300


def template(train, validation, scenes, seed):
    examples, names = [], defaultdict(Counter)
    for _, words, spans, objects in grounded(train):
        for span, item in zip(spans[::-1], objects[::-1], strict=True):
            names[item.name][" ".join(words[span])] += 1
            words[span] = ["{}" + "'s" * words[span][-1].endswith("'s")]
        if len(objects) <= 2:
            examples.append((describe(objects), " ".join(words)))
    common = dict(Counter(frame for _, frame in examples).most_common(FRAMES))
    model = classifier(0.3).fit(*zip(*(own for own in examples if own[1] in common), strict=True))
    select, slots = selector(train, (1, 2), 5), np.char.count(model.classes_, "{}")

    def candidates(scene):
        chosen = select(scene)
        each = model.predict_log_proba([describe(own) for own, _ in chosen]) if chosen else []
        for (objects, salience), scores in zip(chosen, each, strict=True):
            for i in np.argsort(np.where(slots == len(objects), -scores, np.inf))[:5]:
                text = model.classes_[i].format(*(names[own.name].most_common(1)[0][0] for own in objects))
                yield text, [scores[i], salience, len(text.split()), len(objects)]

    return tuned(lambda scenes: [list(candidates(own)) for own in scenes], train, validation, scenes, [1, 1, 0, 0])
