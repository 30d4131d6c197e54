import pickle

import jaxreg
from jaxreg.messages import Message, Parameter, Row

MESSAGE = Message(Parameter("y"), " is NaN in row ", Row(3), "; pass ", Parameter("firth", "True"))


def test_message_is_the_concatenation_of_its_parts():
    assert MESSAGE == "y is NaN in row 3; pass firth=True"


def test_parts_survive_concatenation_and_are_mapped():
    mapped = ("row 3: " + MESSAGE + ".").map_parts(
        lambda row: Row(row.index + 2), lambda parameter: f"--{parameter.name}"
    )
    assert mapped == "row 3: --y is NaN in row 5; pass --firth."


def test_error_fields_default_to_the_first_parts_and_survive_pickling():
    error = pickle.loads(pickle.dumps(jaxreg.FitError(MESSAGE, jaxreg.Status.ONE_CLASS, column=0)))
    assert (error.parameter, error.row, error.column) == ("y", 3, 0)
    assert (str(error), error.status) == (MESSAGE, jaxreg.Status.ONE_CLASS)
    assert error.message.parts == MESSAGE.parts
