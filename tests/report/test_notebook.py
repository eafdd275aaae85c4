from jupyter_client.manager import run_kernel

from kit.runs import PATIENCE


def test_a_real_kernel_gets_one_display_that_is_updated_in_place(tiny, tmp_path):
    cell = f"""
import headway
run = headway.train(
    model={tiny()!r}, data=[{{"prompt": "<script>alert(1)</script>"}}], prompts_per_step=1, steps=3, dtype="float32",
    rewards=[lambda completions: [len(set(text)) for text in completions]], sampling={{"max_new_tokens": 8}},
)
"""
    heard = []
    with run_kernel(cwd=str(tmp_path)) as kernel:
        reply = kernel.execute_interactive(cell, output_hook=heard.append, timeout=PATIENCE)
    assert reply["content"]["status"] == "ok", reply
    kinds = [message["msg_type"] for message in heard]
    assert kinds.count("display_data") == 1
    assert kinds.count("update_display_data") > 1
    last = [m for m in heard if m["msg_type"] == "update_display_data"][-1]["content"]["data"]["text/html"]
    assert all(part in last for part in ('value="3" max="3"', "step 3/3", "<polyline", "&lt;script&gt;"))
    assert "<script>" not in last
