from tests.support.contract import Contract


class TestTorch(Contract):
    engine = "torch"
