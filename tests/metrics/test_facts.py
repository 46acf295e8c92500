import random

import pytest

from pegasus_jax.metrics.facts import unsupported_facts
from tests.texts import read_rows

SAME_AMOUNT = "$4m", "4 million", "four million", "4,000,000", "£4 Million", "0.004bn", "4000k"


def lacked(summary, document, language="en"):
    return [summary[start:end] for start, end in unsupported_facts(summary, document, language)]


@pytest.mark.parametrize("written", SAME_AMOUNT)
def test_an_amount_is_known_by_its_value(written):
    for stated in SAME_AMOUNT:
        assert not lacked(f"It paid {written} for the site.", f"The price was {stated}, they say.")
    for stated in "$40m", "4 billion", "400,000", "fourteen million", "4.1 million":
        assert lacked(f"It paid {written} for the site.", f"The price was {stated}, they say.")


@pytest.mark.parametrize(
    ("summary", "document", "expected"),
    [
        ("It cost half a million.", "It cost £500,000.", []),
        ("They expect 5 million.", "They expect between 5 and 6 million.", []),
        ("A four-year-old was found.", "The child, 4, was found.", []),
        ("It took 4 hours.", "It cost $4m.", ["4"]),
        ("The wall is 4 metres high.", "The wall is 4m high.", []),
        ("About 4 million came.", "Some 3.9m came.", []),
        ("Exactly 4 million came.", "Some 3.9m came.", ["4 million"]),
        ("It opened around 2015.", "It opened in 2012.", ["2015"]),
        ("One of them came first, with thousands.", "She won.", []),
        ("It rose 3.5%.", "It rose 35 percent.", ["3.5"]),
        ("It sold 1,200.", "it sold 1, 200 .", []),
        ("They met on 4 March.", "They met on March 5 and on 4 May.", ["4"]),
        ("They met on March 3rd.", "They met from 3 to 5 March.", []),
        ("They met on 4 March 2021.", "Date: 2021-03-04", []),
        ("They met on 2021-03-04.", "They met on March 4, 2021.", []),
        ("They met on 2021-04-03.", "They met on March 4, 2021.", ["2021-04-03"]),
        ("They met on Friday in January.", "They met on Monday, in Jan.", ["Friday"]),
        ("John hired Mary Smith.", "Peter hired Mary Jones.", ["John", "Smith"]),
        ("Globex will hire staff.", "Acme will hire staff.", ["Globex"]),
        ("Workers in Los Angeles quit.", "Staff quit.", ["Los Angeles"]),
        ("He went to Austria.", "He went to Australia.", ["Austria"]),
        ("They blame Mr Johnston.", "They blame Johnson.", ["Johnston"]),
        ("They met Zoë's aides.", "They met the aides of ZOE.", []),
        ("The UN met the United States.", "The United Nations met the U.S. there.", []),
        ("They met British and Chinese aides.", "They came from Britain and China.", []),
        ("Police Arrest Man In Leeds", "Officers held someone in York.", ["Leeds"]),
        ("a man was held in ohio .", "Someone was arrested in Texas.", ["ohio"]),
        ("It paid $4.5 million.", "It paid $4.5\nmillion, or 4 MİLLİON.", []),
        ("It paid $4.2 million.", "It paid $4,213,000.", []),
        ("It paid $4 million in the third quarter.", "It paid USD4m in Q3.", []),
        ("More than 100 came.", "Some 93 came.", ["100"]),
        ("1. Sales rose in 2019-20.\n2. They met at 3:00.", "Sales rose in 2019. At 3.", []),
        ("On May 5, 300 died.", "On May 5, 900 died.", ["300"]),
        ("They met on 04.03.2021.", "They met on 04.03.2019.", ["04.03.2021"]),
        ("They met in 2021.", "They met on 04.03.2021.", []),
        ("They met French and Welsh aides.", "They came from France and Wales.", []),
        ("Mr. Baker will come.", "Jones will come.", ["Baker"]),
        ("US troops came on Saturday.", "Troops sat with us.", ["US", "Saturday"]),
        ("", "", []),
    ],
)
def test_what_the_document_lacks_is_found(summary, document, expected):
    assert lacked(summary, document) == expected


@pytest.mark.parametrize(
    ("language", "summary", "document", "expected"),
    [
        ("de", "Die Firma zahlt Kowalczyk 4 Millionen.", "Es sind vier Millionen.", ["Kowalczyk"]),
        ("de", "Es sind 1.500,5 Tonnen.", "Es sind 1500,5 Tonnen.", []),
        ("de", "Es war am 04.03.2021.", "Es war am 4. März 2021.", []),
        ("fr", "Il a payé 2 500 euros à Lyon.", "Deux mille cinq cents euros.", ["Lyon"]),
        ("zh", "公司付了400万元给5人。", "公司付了4000000元。", ["5"]),
        ("und", "He paid 3 to Anna.", "He paid 4.", ["3", "Anna"]),
    ],
)
def test_other_languages(language, summary, document, expected):
    assert lacked(summary, document, language) == expected


def test_no_text_lacks_its_own_facts():
    parts = "4 $4m 1,2 1.234.567 , . - / May march Sept. 03 2021-13-40 half a million İ ǅ ٣ ² U.S."
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(x + rng.choice(["", " ", "\n"]) for x in rng.choices(parts.split(), k=8))
        assert not lacked(text, text, rng.choice(["en", "de", "tr", "und"])), text


def test_it_seldom_faults_a_summary_that_people_found_faithful(real_data):
    found = [], []
    for row in read_rows(real_data / "faithfulness/validation.jsonl.gz"):
        found[row["label"]].append(bool(lacked(row["summary"], row["document"])))
    wrong, right = (sum(each) / len(each) for each in found)
    assert right < 0.05
    assert wrong > 0.3
