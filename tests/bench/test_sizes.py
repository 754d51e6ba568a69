from puffer_train.bench.sizes import iteration_products
from puffer_train.config import Config


def test_cublas_is_given_each_product_of_an_iteration():
    keys = {"vec.total_agents": 8, "train.horizon": 4, "train.minibatch_size": 16}
    config = Config().replace(keys | {"train.replay_ratio": 1})
    products = iteration_products([(6, 3), (2, 6)], config)
    multiplications = sum(b * m * n * k * count for (b, m, n, k, _), count in products.items())
    acting = 5 * 8 * (18 + 12)
    learning = 32 * (2 * 18 + 3 * 12)  # the encoder's inputs need no gradient
    muon = 2 * 5 * ((2 * 3 * 3 * 6 + 27) + (2 * 2 * 2 * 6 + 8))
    assert multiplications == acting + learning + muon
