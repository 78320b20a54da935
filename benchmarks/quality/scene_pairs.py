"""Two captions of an abstract scene as X and Y, and the real scene as Z.

python -m benchmarks scene-pairs -- [MODEL ...]

Each view joins the three sentences of one describer. The task is to find, among the test scenes of the block
split, the other describer's text. Z is the scene's visual features, reduced to 128 directions.
"""

from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.pipeline import make_pipeline

import jaxcca
from benchmarks.common import data_folder
from benchmarks.quality import zoo

COMPONENTS = 64
NAMES = "cca pcca gcca kcca dcca dcca-noi contrastive dpcca dpcca-a dpcca-b bcn"
MODELS = {name: zoo.build(name, COMPONENTS) for name in NAMES.split()}


def main() -> None:
    corpus = jaxcca.scenes.load(data_folder("abstract_scenes"))
    reducer = make_pipeline(CountVectorizer(analyzer=jaxcca.scenes.features), TruncatedSVD(128, random_state=0))
    words = jaxcca.TextFeatures(words=1500, characters=0)

    def part(name: str) -> tuple:
        scenes, captions = corpus.take([i for i in corpus.split(name) if len(corpus.captions[i]) == 6])
        z = (reducer.fit_transform if name == "train" else reducer.transform)(scenes)
        return [" ".join(six[:3]) for six in captions], [" ".join(six[3:]) for six in captions], z

    train, held, test = map(part, ("train", "validation", "test"))

    def run(name: str, model, seed: int, **options) -> list[float]:
        fitted = zoo.fit(model, train[:2], train[2], seed, epochs=8, validation=held, text=words, **options)
        tuning, both = (zoo.both_ways(fitted, *own[:2]) for own in (held, test))
        return [zoo.mean_of("MRR", tuning), *(zoo.mean_of(key, both) for key in ("R@1", "R@10", "MRR"))]

    zoo.experiment(__doc__, MODELS, {"R@1": ".3f", "R@10": ".3f", "MRR": ".3f"}, run, seeds=2)


if __name__ == "__main__":
    main()
