from tests.worker.engine import Engine
from tests.worker.model.compiled import compiled_decoder


def test_the_baseline_compiles_one_whole_layer_for_all(tiny_folder):
    engine, graphs = Engine(tiny_folder), []
    (expected,) = engine.generate([[1, 2, 3]], 1)
    engine.forget()
    forward = engine.runner.forward
    forward.decoder = compiled_decoder(
        forward.decoder, backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert engine.generate([[1, 2, 3]], 1) == [expected]
    assert len(graphs) == 1
