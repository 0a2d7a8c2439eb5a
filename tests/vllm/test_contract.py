from tests.support.contract import Contract


class TestVllm(Contract):
    engine = "vllm"
