"""A document of which the encoder gets little or nothing has an error, and no label."""

from pathlib import Path

import pandas as pd
import pytest
from helpers import TINY_BERT, make_df, make_dls, make_learner, make_quick_learner, words
from test_cli import longdoc

from longdoc_fastai import ChunkedTextDataLoaders, LongDocClassifier, Predictor, load_longdoc

THAI, RUSSIAN = "ผู้เช่าต้องชำระค่าเช่าทุกเดือน ตามสัญญาฉบับนี้ (2026).", "Арендатор платит каждый месяц по этому договору."
UNREAD = [
    "",
    " \u200b",
    THAI,
    RUSSIAN,
    "ᚠᚢᚦ ᚨᚱᚲ ᚷᚹ ok",
    "See: " + "QUJD" * 200,
    "2026/Annex 9 - the lease (signed).pdf",
]
READ = ["The rent is due." + " " * 9000, "The café is open ☺", "No"]


@pytest.fixture(scope="module")
def learn():
    return make_quick_learner(TINY_BERT)


def test_each_has_an_error_and_the_others_their_answer(learn):
    with pytest.warns(UserWarning, match="7 document.s. cannot be read"):
        table, passages = learn.predict_df(UNREAD + READ, review=0.5), learn.evidence_df(UNREAD + READ)
    assert table.error.notna().tolist() == table.prediction.isna().tolist() == [True] * 7 + [False] * 3
    assert table.p_red[7:].tolist() == pytest.approx(learn.predict_df(READ).p_red.tolist())
    assert table.needs_review[:7].all() and passages.document.tolist() == [7, 8, 9]


@pytest.mark.parametrize("text", UNREAD)
def test_where_there_is_no_room_for_an_error_it_is_raised(learn, text):
    for use in (learn.predict, learn.explain, learn.embed, lambda text: learn.dls.test_dl(["No", text])):
        with pytest.raises(ValueError, match="is (empty|mostly unknown|only the name|in a script)"):
            use(text)


@pytest.mark.filterwarnings("ignore:.*cannot be read")
def test_the_command_and_an_export_do_the_same(learn):
    pytest.importorskip("onnxscript")
    learn.save_pretrained("model"), learn.export_onnx("export")
    Path("in").mkdir()
    for number, text in enumerate(UNREAD + READ):
        Path("in", f"{number}.txt").write_text(text)
    assert "0.txt: The document is empty" in longdoc("predict", "model", "in", "--out", "a.csv", fails=True).stderr
    for table in (pd.read_csv("a.csv"), Predictor("export").predict_df(Path("in"))):
        assert table.error.notna().tolist() == table.prediction.isna().tolist() == [True] * 7 + [False] * 3
    assert "is empty" in Predictor("export").predict_df(Path("in/0.txt")).error[0]


@pytest.mark.filterwarnings("ignore:.*cannot be read")
def test_a_script_that_is_spelt_out_counts_as_read_if_training_had_it():
    make_quick_learner(TINY_BERT, make_df().assign(text=[f"{RUSSIAN} {i}" for i in range(18)])).save_pretrained("model")
    assert load_longdoc("model").predict_df([RUSSIAN, THAI]).prediction.notna().tolist() == [True, False]


def test_training_names_a_few_such_rows_and_refuses_a_table_of_them():
    df = make_df()
    with pytest.warns(UserWarning, match="rows 0, 1 is empty"):
        make_dls(TINY_BERT, df.assign(text=["", " ", *df.text[2:]]))
    with pytest.raises(ValueError, match="mostly unknown to the tokenizer"):
        make_dls(TINY_BERT, df.assign(text=THAI + " " + df.label))
    with pytest.raises(ValueError, match="row 0: The document is empty"):
        LongDocClassifier(TINY_BERT, epochs=0).fit(["", *df.text[1:]], df.label)


@pytest.mark.parametrize("name", ["a.xlsx", "a.csv", None])
def test_a_text_that_excel_has_cut_is_refused(arch, name):
    df = make_df()
    df.loc[3, "text"] = words(20_000)[:32_767]
    if name:
        df.to_excel(name) if name.endswith("xlsx") else df.to_csv(name)
    with pytest.raises(ValueError, match="32,767 characters"):
        ChunkedTextDataLoaders.from_csv(name, arch=arch) if name else make_dls(arch, df)
    with pytest.raises(ValueError, match="row 3 has 32,767 characters"):
        make_learner(arch).predict_df(df)
    df.loc[2, "text"] = words(20_000)  # so this table has not been through Excel
    assert len(make_dls(arch, df).train_ds) == 12


@pytest.mark.filterwarnings("ignore:.*cannot be read")
def test_figures_and_a_few_latin_words_do_not_make_a_foreign_text_read(learn):
    lease = (
        "Договор аренды № 125/2024 от 15.03.2024. Плата 150000 рублей ежемесячно. ИНН 7701234567, счет 40702810900. "
    )
    note = "Пациент принимает metformin и lisinopril два раза в день, жалоб нет. "
    japanese = "借主は毎月末日までに翌月分の賃料を貸主の指定する銀行口座に振り込む方法により支払うものとする。"
    quoting = "The tenant, ООО Ромашка и партнеры по аренде, pays the rent on the first day of every month."
    table = learn.predict_df([lease * 10, note * 400, japanese, quoting])
    assert table.error.notna().tolist() == [True, True, True, False]


@pytest.mark.filterwarnings("ignore:.*cannot be read")
def test_a_sentence_may_end_in_a_files_name(learn):
    sentences = ["Please review and sign the attached lease.pdf", "Tenant portal is down, error 500 on /login.html"]
    names = ["report.xlsx", r"C:\docs\a.pptx", "/data/all of the many old and new leases that we have had so far/a.pdf"]
    assert learn.predict_df(sentences + names).error.notna().tolist() == [False] * 2 + [True] * 3


@pytest.mark.filterwarnings("ignore:.*is empty")
def test_an_evaluation_scores_no_unread_document(learn):
    evaluation = learn.evaluate(make_df()[:10].assign(text=["", " ", *(words(20, seed) for seed in range(8))]))
    assert evaluation.documents == list(range(2, 10)) and "2 other document(s) cannot be read" in repr(evaluation)


def test_a_file_of_the_length_of_a_full_cell_is_whole(arch):
    df = make_df().assign(file=[f"{i}.txt" for i in range(18)])
    for name, text in zip(df.file, [("w1 " * 11_000)[:32_766] + ".", *df.text[1:]], strict=True):
        Path("in").mkdir(exist_ok=True), Path("in", name).write_text(text)
    dls = ChunkedTextDataLoaders.from_files(df.drop(columns="text"), "in", arch=arch)
    assert len(dls.train_ds.items.text["0.txt"]) == 32_767
