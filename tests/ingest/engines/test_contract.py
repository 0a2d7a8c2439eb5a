from tests.contract import Contract


class TestTorch(Contract):
    engine = "torch"
