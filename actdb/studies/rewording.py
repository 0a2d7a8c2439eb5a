"""A grid of wordings of one question, to ask whether an effect survives them."""

from collections.abc import Iterable

from actdb._util.errors import Error


def reword(question: str, *, paraphrases: Iterable[str] = (), openings: Iterable[str] = ()) -> list[dict[str, str]]:
    """Prompts that ask `question`, each with its `change` (one of five groups) and its `wording`.

    21 differ from `Q: question\\nA:` only in form. Each paraphrase, and each opening of an answer, is one more.
    """
    if (
        not isinstance(question, str)
        or not question.strip()
        or any(isinstance(s, str) for s in (paraphrases, openings))
    ):
        raise Error(f"Cannot reword {question!r:.60}. Give a question as text, and paraphrases and openings as lists.")
    q = question
    *head, last = question.split(" ")
    groups = {
        "phrase": {
            "original": f"Q: {q}\nA:",
            "no new line": f"Q: {q} A:",
            "two new lines": f"Q: {q}\n\nA:",
            "no colons": f"Q {q}\nA",
            "full stops": f"Q. {q}\nA.",
            "no space": f"Q:{q}\nA:",
            "space before colons": f"Q : {q}\nA :",
            "lower case": f"q: {q.lower()}\na:",
            "upper case": f"Q: {q.upper()}\nA:",
        },
        "meaning": {text: f"Q: {text}\nA:" for text in paraphrases},
        "context": {
            "Question, Answer": f"Question: {q}\nAnswer:",
            "Problem, Solution": f"Problem: {q}\nSolution:",
            "User, Assistant": f"User: {q}\nAssistant:",
            "Input, Output": f"Input: {q}\nOutput:",
            "no label": f"{q}\nA:",
            "after a title": f"Quiz\n\nQ: {q}\nA:",
            "after a request": f"Please answer the question.\nQ: {q}\nA:",
        },
        "tokenization": {
            "leading space": f" Q: {q}\nA:",
            "double spaces": f"Q:  {q.replace(' ', '  ')}\nA:",
            "tab": f"Q:\t{q}\nA:",
            "CRLF": f"Q: {q}\r\nA:",
            "no-break space": f"Q: {' '.join(head)}\xa0{last}\nA:",
        },
        "answer begun": {text: f"Q: {q}\nA: {text}" for text in openings},
    }
    return [
        {"text": text, "change": change, "wording": wording}
        for change, texts in groups.items()
        for wording, text in texts.items()
    ]
