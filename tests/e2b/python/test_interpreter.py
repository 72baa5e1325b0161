import base64

import e2b
import pytest

pytestmark = pytest.mark.prepared


def test_python_streams_keeps_state_and_shows_results(sdk):
    sandbox, seen = sdk.Interpreter.create(envs={"KEPT": "outer"}), []
    run = sandbox.run_code
    first = run("import os, sys; x = 41; print('out'); print('err', file=sys.stderr); 'text'", on_stdout=seen.append)
    assert (first.logs.stdout, first.logs.stderr, first.text, seen[0].line) == (["out\n"], ["err\n"], "text", "out\n")
    second = run("x + 1")
    assert (second.text, second.execution_count) == ("42", first.execution_count + 1)
    assert run("os.environ['KEPT'], os.getcwd()", envs={"KEPT": "inner"}).text == "('inner', '/home/user')"
    assert run("os.environ['KEPT']").text == "outer"
    assert run("!whoami").logs.stdout[0].strip() == "user"
    assert run("{'a': [1, None]}").results[0].json == {"a": [1, None]}
    error = run("1 / 0").error
    assert error.name == "ZeroDivisionError" and "1 / 0" in error.traceback

    table = run("import pandas; pandas.DataFrame({'a': [1, 2], 'b': ['x', None]})").results[0]
    assert table.data == {"a": [1, 2], "b": ["x", None]} and "<table" in table.html
    plot = run(
        "import matplotlib.pyplot as plt; plt.plot([1, 2], [3, 4], label='up'); "
        "plt.title('Rise'); plt.xlabel('Time (s)'); plt.show()"
    )
    chart = plot.results[0].chart
    assert base64.b64decode(plot.results[0].png).startswith(b"\x89PNG")
    assert (chart.type, chart.title, chart.x_unit, chart.elements[0].points) == ("line", "Rise", "s", [(1, 3), (2, 4)])
    assert [bar.value for bar in run("plt.bar(['a', 'b'], [5, 6]); plt.show()").results[0].chart.elements] == [5, 6]

    assert "gabion serve --allow blocked.test" in "".join(run("!curl -s blocked.test").logs.stderr)
    with pytest.raises(e2b.TimeoutException):
        run("import time; time.sleep(1000)", timeout=1)
    assert run("x").text == "41"
    assert run("os._exit(1)").error.name == "DeadKernel"
    assert run("x").error.name == "NameError"


def test_contexts_keep_languages_and_states_apart(sdk):
    sandbox = sdk.Interpreter.create()
    run = sandbox.run_code
    run("const x = await Promise.resolve(41); console.log(require('node:os').platform())", language="javascript")
    assert run("console.log(process.env.ONCE); x + 1", language="js", envs={"ONCE": "1"}).text == "42"
    assert run("throw new TypeError('bad')", language="javascript").error.name == "TypeError"
    assert run("const y: number = 2; y * 2", language="typescript").text == "4"
    run("x=41", language="bash")
    assert (
        "".join(run("echo $((x + 1)) $ONCE", language="bash", envs={"ONCE": "it's"}).logs.stdout).strip() == "42 it's"
    )
    assert run('test -n "$ONCE"', language="bash").error.value == "1"

    context = sandbox.create_code_context(cwd="/tmp")
    assert run("import os; x = os.getcwd(); x", context=context).text == "/tmp"
    assert context.id in [known.id for known in sandbox.list_code_contexts()]
    sandbox.restart_code_context(context)
    assert run("x", context=context).error.name == "NameError"
    sandbox.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        run("1", context=context)
    with pytest.raises(e2b.SandboxException, match="no kernel for r"):
        run("1", language="r")
    with pytest.raises(e2b.SandboxException, match="has no code interpreter"):
        sdk.Interpreter.create("base").run_code("1")
