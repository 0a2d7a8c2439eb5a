from tests.contract import Contract


class TestVllm(Contract):
    engine = "vllm"
