"""The colours of every plot and page. They are Okabe and Ito's, which colour-blind readers can tell apart."""

PALETTE = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442"]
NEGATIVE, POSITIVE = PALETTE[:2]  # blue and orange


def translucent(colour: str, opacity: float) -> str:
    """For CSS, behind text."""
    red, green, blue = bytes.fromhex(colour.removeprefix("#"))
    return f"rgba({red},{green},{blue},{opacity:.2f})"
