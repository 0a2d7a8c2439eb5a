"""The classes of words, in English, and the SQL function that gives them."""

from actdb.query.sql.quoting import literal

ARTICLES = ("a", "an", "the")
_STOP_WORDS = """
    i me my mine myself we us our ours ourselves you your yours yourself yourselves he him his himself she her hers
    herself it its itself they them their theirs themselves this that these those who whom whose which what
    am is are was were be been being have has had having do does did doing will would shall should can could may
    might must and or but nor so yet if because as although though while until unless than whether
    of at by for with without about against between among into onto through during before after above below to from
    up down in out on off over under upon within again then once here there when where why how
    all any both each either neither few more most other some such no not only own same too very just also
    s t d m ll re ve 's 't 'd 'm 'll 're 've n't
"""
STOP_WORDS = tuple(_STOP_WORDS.split())
_REACH = 24  # how many characters to search on each side of a token for the rest of its word


def _quoted(words: tuple[str, ...]) -> str:
    return ", ".join(map(literal, words))


# With offsets, a token is judged by the whole word that it is part of: the "a" of "pasta" is no article.
TOKEN_CLASS = rf"""
    CREATE MACRO _word_class(w) AS CASE
        WHEN w IN ({_quoted(ARTICLES)}) THEN 'article'
        WHEN list_contains([{_quoted(STOP_WORDS)}], replace(w, '’', chr(39))) THEN 'stop word'
        WHEN w = '' THEN 'space'
        WHEN regexp_full_match(w, '\pN+([.,]\pN+)*') THEN 'number'
        WHEN regexp_full_match(w, '[\pP\s]+') THEN 'punctuation'
        WHEN regexp_full_match(w, '[\pP]?[\pL\pM\pN]+') THEN 'word'
        WHEN w IS NOT NULL THEN 'other' END;
    CREATE MACRO token_class
        (token) AS _word_class(lower(regexp_replace(token, '^\s+|\s+$', '', 'g'))),
        (text, char_start, char_end) AS CASE WHEN char_end = 0 THEN 'other' ELSE _word_class(lower(regexp_replace(
            if(regexp_matches(substr(text, char_start + 1, 1), '[\pL\pM\pN]') AND char_start < char_end,
                regexp_extract(text[greatest(char_start - {_REACH - 1}, 1):char_start], '[\pL\pM\pN]*$'), '')
            || text[char_start + 1:char_end] ||
            if(regexp_matches(substr(text, char_end, 1), '[\pL\pM\pN]') AND char_start < char_end,
                regexp_extract(substr(text, char_end + 1, {_REACH}), '^[\pL\pM\pN]*'), ''),
            '^\s+|\s+$', '', 'g'))) END"""
