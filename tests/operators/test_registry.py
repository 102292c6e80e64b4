import onnx
import pytest

from shoal import operators
from shoal.operators.registry import Trait, define


def test_every_operator_with_a_seed_is_known_to_be_random():
    seeded = [s for s in onnx.defs.get_all_schemas() if "seed" in s.attributes]
    assert len(seeded) >= 7
    for schema in seeded:
        node = onnx.NodeProto(op_type=schema.name, domain=schema.domain)
        assert operators.has(node, Trait.RANDOM), schema.name


def test_rules_that_belong_together_come_together():
    for key, operator in operators.OPERATORS.items():
        assert Trait.LONG_SUM not in operator.traits or operator.summed, key
        assert bool(operator.cost) == bool(operator.work), key


def test_nothing_is_known_of_a_namesake_in_another_domain():
    assert operators.has(onnx.NodeProto(op_type="MatMul", domain="ai.onnx"), Trait.HEAVY)
    namesake = operators.of(onnx.NodeProto(op_type="MatMul", domain="com.example"))
    assert not (namesake.traits or namesake.lowering or namesake.rows)


def test_a_second_rule_cannot_silently_replace_the_first():
    with pytest.raises(AssertionError, match="Relu has its lowering"):
        define("Relu", lowering=lambda g, call: call[0])
