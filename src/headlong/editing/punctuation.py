"""The corrections of punctuation, and of the spaces beside it."""

from headlong.editing import function_words
from headlong.editing.alignment import Alignment
from headlong.editing.protection import QUOTE_MARKS
from headlong.editing.words import PUNCTUATION, SENTENCE_ENDS


def punctuates(aligned: Alignment, old: range, new: range) -> bool:
    """Whether these marks may take the place of those. Either may be none."""
    was, now = [aligned.old[i].text for i in old], [aligned.new[j].text for j in new]
    if not was and now == ["'"] and old.start and not aligned.new[new.start].gap:
        # A plural's possessive, unless it closes a quotation that the answer opens.
        alone = not any(word.text in ("'", "\u2018") for word in aligned.new[: new.start])
        return (
            alone
            and aligned.old[old.start - 1].text.endswith("s")
            and not aligned.is_fact(old.start - 1)
        )
    if not PUNCTUATION.issuperset(was + now) or len(now) > 1 or any(map(aligned.is_fact, old)):
        return False
    if not old.start or aligned.splits_facts(old.start, old.stop):
        return False
    before, last = aligned.old[old.start - 1], old.stop == len(aligned.old)
    # "No smoking" and "No, smoking" are opposites.
    if not last and len(was) != len(now) and function_words.negations([before.shown]):
        return False
    # Which side of a closing quote has the mark is a matter of house style.
    if last and not was and before.text in QUOTE_MARKS:
        return aligned.old[old.start - 2].text[-1].isalnum()
    if before.text in QUOTE_MARKS or (now and before.text in PUNCTUATION and not was):
        return False
    # The commas around a name tell whether it adds to a noun or singles one out.
    if was == [","] and not now and (aligned.is_fact(old.start - 1) or aligned.is_fact(old.stop)):
        return False
    if last:
        return bool(now) and (was != ["!"] or now == ["?"])
    if aligned.is_fact(old.start - 1) and aligned.is_fact(old.stop) and "." in was + now:
        return False
    after = aligned.new[new.stop].shown if new.stop < len(aligned.new) else "A"
    if now and now[0] in SENTENCE_ENDS:
        return after[0].isupper() and (was != ["!"] or now == ["?"])
    if "." in was:
        # The full stop of an abbreviation stays.
        ends = old.stop in aligned.sentence_starts or aligned.is_function_word(before, old.start)
        return ends and (not after[0].isupper() or after == "I")
    return True


def respaces(aligned: Alignment, i: int, gap: str) -> bool:
    """Whether a word that stays may get this gap before it."""
    before, word = aligned.old[i - 1], aligned.old[i]
    if word.gap not in ("", " ") or word.protected:
        return False
    if gap:
        return before.text in PUNCTUATION and word.text[0].isalpha() and not before.protected
    # French puts a space before the taller marks.
    tight = PUNCTUATION if aligned.lexicon(i).language != "fr" else ",."
    return word.text in tight and (
        i + 1 == len(aligned.old) or bool(aligned.old[i + 1].gap) or word.text == ","
    )
