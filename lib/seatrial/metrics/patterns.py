"""Widen a user's regular expression, so that how a number is printed never decides whether its line is read.

A pattern is written from a healthy run's first lines. Later ones have `nan`, exponents, other padding and
grouped thousands, and a line that does not match is skipped in silence. A line that fits only with
a number of another form, another unit or a word may or may not be meant: its match has the group `DOUBT`.
"""

import re

from seatrial.metrics import units

DOUBT = "_doubt"
DIGITS = r"(?:\d+(?:\.\d+|\.(?=[eE][-+]?\d))?|(?<![\w.])\.\d+)"
GROUPING = r"[,_'\u2019\u00a0\u202f]"
_NAN = r"(?<![A-Za-z])(?i:nan|inf(?:inity)?)"
NOT_FINITE = rf"{_NAN}(?=(?:[mnu\u00b5]?s|secs?|it|[KMGT]i?B|[kx])?(?![A-Za-z]))"
_BLANK = r"[ \t]"
_BEFORE_NUMBER = rf"(?=[-+]?(?:\.?\d|{_NAN}))"
_NUMBER = rf"(?:(?<![\w-])[-+])?(?:\d+(?:{GROUPING}\d+)++(?:\.\d+)?|\d+(?:\.\d{{3}}){{2,}}|{DIGITS}(?:[eE][-+]?\d+)?)"
_SPACED = r"[-+]?\d{1,3}(?: \d{3}){1,4}(?:\.\d+)?"
_NO_VALUE = r"\b(?i:none|null|nil|n/?a|undefined)\b"
_LABEL = re.compile(r"(?<!\(\?)(?<!\(\?<)[:=]$")

_DIGIT_SET = r"(?:\\d|\[(?=[^\]]*(?:\\d|0-9))(?:\\[d.+-]|0-9|[-+.,eE])+\])"
_TOKEN = rf"""
    (?P<blanks>(?:[ \t]|\\[ ts])+?)(?:(?P<repeat>[*+?]|\{{[\d,]+\}})|(?![ \t]|\\[ ts]))
  | (?P<number>{_DIGIT_SET}\+(?:\\\.{_DIGIT_SET}\+)?(?![?+]))
  | (?P<wildcard>\.[*+]\??)(?P<word>[A-Za-z]\w*+)(?![*+?{{])
  | \\(?P<earlier>[1-9])(?!\d\d) | \(\?\#[^)]*\) | \\N\{{[^}}]*\}} | \\. | \[\^?\]?(?:\\.|[^\]\\])*\]
  | (?P<open>\((?:\?P<(?P<name>\w+)>|\?<[=!]|(?P<plain>(?!\?)))?) | (?P<close>\))
  | (?P<text>[A-Za-z\u00b5]++(?:\\?/[A-Za-z]++)?+)(?![*+?{{])
"""
_TOKENS = re.compile(_TOKEN, re.DOTALL | re.VERBOSE)
# In a verbose pattern, bare spaces and comments mean nothing.
_VERBOSE_TOKENS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|(?P<ignored>\s+|(?<!\(\?)\#.*)", re.MULTILINE)
_ENDS_IN_BLANKS = re.compile(r"(?:(?:[ \t]|\\[ ts])[*+?]?)+$")
_ENDS_IN_WILDCARD = re.compile(r"(?:^|(?:(?<!\\)\.|\]|\\[DW])[*+]\??)(?:\(\?:|\(|\\b)*$")


def widen(regex: str) -> tuple[str, dict[str, str]]:
    """Return a pattern that takes any blanks and any spelling of a number, and the unit after each metric."""
    if re.compile(regex).flags & re.VERBOSE:
        regex = _VERBOSE_TOKENS.sub(lambda token: "" if token["ignored"] else token[0], regex)
    groups: list[re.Match[str]] = []  # those that are open
    numbered: list[str] = []  # each group gets a name, since `DOUBT` would shift their numbers
    ends: dict[int, re.Match[str]] = {}  # each metric's opening, by where its group ends
    written: dict[str, str] = {}

    def rewrite(token: re.Match[str]) -> str:
        before, after = regex[: token.start()], regex[token.end() :]
        if token["close"]:
            opened = groups.pop() if groups else None
            if not (opened and opened["name"]):
                return ")"
            if opened["name"] != "step":
                ends[token.end()] = opened
            own = regex[opened.end() : token.start()]
            others = _other_spellings(regex[: opened.start()], own, after, opened["name"] != "step")
            return f"|{others}){_padding_after(after)})"
        if token["open"]:
            groups.append(token)
            if token["name"] or token["plain"] is not None:
                numbered.append(token["name"] or f"_{len(numbered)}")
                return f"{f'(?:{_padding_before(before)}' if token['name'] else ''}(?P<{numbered[-1]}>"
            return token[0]
        if token["earlier"]:
            return f"(?P={numbered[int(token['earlier']) - 1]})"
        if any(group["name"] or group[0].startswith("(?<") for group in groups):
            return token[0]  # a look-behind must keep its width
        if word := token["word"]:  # `.*loss` takes `z_loss` only on a line with no `loss` of its own
            return rf"(?:{token[0]}(?<![\w/]{word})|{token[0]})"
        unit = (token["text"] or "").replace("\\", "")
        if units.UNIT.fullmatch(unit) and (opened := ends.get(len(_ENDS_IN_BLANKS.sub("", before)))):
            written[opened["name"]] = unit
            # Only other text can show that a number with no magnitude is meant.
            bare = r"|(?![.,]?\d)" if unit in units.MAGNITUDES and (opened.start() or after) else ""
            return rf"(?:{unit}|(?P<{DOUBT}>(?:{units.alternatives(unit)}{bare})(?![A-Za-z/])))"
        if token["number"]:
            others = _other_spellings(before, token[0], after, False)
            return f"{_padding_before(before)}(?:{token[0]}|{others}){_padding_after(after)}"
        return _blanks(token, before, after) if token["blanks"] else token[0]

    return _TOKENS.sub(rewrite, regex), written


def _blanks(token: re.Match[str], before: str, after: str) -> str:
    count = len(re.findall(r"\\?.", token["blanks"]))
    if token["repeat"] and (token["repeat"] != "+" or after.startswith(("?", "+"))):
        return rf"{_BLANK * (count > 1)}\s{token['repeat']}"
    if not before or after.startswith((".*", ".+")) or re.search(r"(?<!\\)\.[*+]\??$", before):
        return r"\s"  # other blanks are matched already, and to try them twice is slow on a line of spaces
    following = _TOKENS.match(after)
    if following and (following["name"] or following["number"]) and before[-1] in ":=|([/":
        # `step:%4d` prints no space once the number fills its width.
        return rf"(?:\s+|{_BEFORE_NUMBER}|$)"
    return r"\s+"


def _padding_before(before: str) -> str:
    is_covered = not before or (before.endswith((" ", "\t")) and before.strip())
    return "" if is_covered else rf"(?:{_BLANK}+{_BEFORE_NUMBER})?"


def _padding_after(after: str) -> str:
    if after.startswith(","):
        # In `1,000, loss`, the first comma is not the one that the pattern means.
        return rf"(?!(?:,\d{{3}})+(?:\.\d+)?,(?: |$)){_BLANK}*"
    if not after or after.startswith((" ", "\t", r"\s", ".", "(", r"\d")):
        return ""
    # A unit may follow the padding, but not a longer word that starts as it does.
    return rf"(?:{_BLANK}+(?![A-Za-z]{{{len(_leading_word(after)) + 1}}}))??"


def _leading_word(text: str) -> str:
    return re.split(r"[^A-Za-z]", text, maxsplit=1)[0]


def _other_spellings(before: str, own: str, after: str, is_metric: bool) -> str:
    """Return what a number may also match. These come after its own form, so that form is preferred."""
    forms, label = [rf"[-+]?{NOT_FINITE}"], _ENDS_IN_BLANKS.sub("", before)
    if unit := _leading_word(after):
        forms.append(rf"[-+]?{_NAN}(?={unit})")
    if not is_metric and re.search(r"\d", re.sub(r"\[.*?\]|\{.*?\}", "", own)):
        return "|".join(forms)  # it picks some steps, or one rank
    # Its own form, with a sign, grouped thousands or an exponent, is in no doubt.
    has_own = rf"(?=[-+]?(?:\d+{GROUPING})*(?:{own}))"
    doubtful = [rf"{_NUMBER}(?:[kKM]\b)?", _NO_VALUE, r"\b(?i:tensor|array)\(\S+"]
    if _ENDS_IN_WILDCARD.search(label):  # there, a number's form is what picks it from among the others
        forms += [rf"[-+]?{DIGITS}[eE][-+]?\d+", rf"{has_own}(?<![\w-])[-+]{DIGITS}"]
    else:
        forms.append(has_own + _NUMBER)
    if _LABEL.search(label.rstrip(")")):
        forms.append(rf"(?=[-+]?(?:\d+ ){{0,4}}(?:{own})){_SPACED}")
        doubtful.append(r"\S+|$")
    return "|".join([*forms, f"(?P<{DOUBT}>(?:{'|'.join(doubtful)}))"])


def without_doubt(widened: str) -> str:
    return widened.replace(f"(?P<{DOUBT}>", f"(?P<{DOUBT}>(?!)")
