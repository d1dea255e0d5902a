"""Run a script in a subprocess."""

import subprocess
import sys
import textwrap

TIMEOUT = 120
"""Seconds after which a subprocess is considered hung."""

PRELUDE = "import cmdpfast as cf\nfrom cmdpfast import gallery\n"


def build_command(script, prelude=PRELUDE):
    return [sys.executable, "-c", prelude + textwrap.dedent(script)]


def run_script(script, prelude=PRELUDE, launcher=(), **options):
    arguments = [*launcher, *build_command(script, prelude)]
    process = subprocess.run(
        arguments, capture_output=True, text=True, timeout=TIMEOUT, check=False, **options
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def run_interrupted(setup, long_statement, follow_up, delay=0.7):
    """Send SIGINT during `long_statement`, which must then stop; return the output of `follow_up`.

    The signal is sent after `delay` seconds of CPU time. The work after it is measured in CPU time
    too, so the load on the machine affects neither.
    """
    script = f"""
        import os, signal, threading, time
        def send_sigint():
            while time.process_time() < signal_time:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        {setup}
        signal_time = time.process_time() + {delay}
        try:
            threading.Thread(target=send_sigint, daemon=True).start()
            {long_statement}
        except KeyboardInterrupt:
            while threading.active_count() > 1:
                if time.process_time() > signal_time + 1.5:
                    print("still working", flush=True)
                    os._exit(0)
                time.sleep(0.01)
            {follow_up}
    """
    return run_script(script).stdout.strip()
