//! `run --pty`, from a real terminal.

use crate::harness::{Host, run};

/// Starts its arguments on a terminal, resizes that, types at it, and prints all that it has shown.
const USER: &str = r#"
import fcntl, os, pty, struct, sys, termios
pid, terminal = pty.fork()
if pid == 0:
    os.execv(sys.argv[1], sys.argv[1:])
shown = b""
def type_and_see(keys, text):
    global shown
    start = len(shown)
    os.write(terminal, keys)
    while text not in shown[start:]:
        shown += os.read(terminal, 4096)
type_and_see(b"", b"ready>")
fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 31, 97, 0, 0))
type_and_see(b"until [ \"$(stty size)\" = '31 97' ]; do sleep 0.05; done; echo in $APOLLO_TASK\r", b"in run")
type_and_see(b"sh -c 'echo $((6 * 7)); exec sleep 600'\r", b"42")
type_and_see(b"\x03", b"ready>")
os.write(terminal, b"exit 9\r")
status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
print(status, bool(termios.tcgetattr(terminal)[3] & termios.ECHO))
"#;

#[test]
fn a_shell_gets_the_windows_size_and_ctrl_c_and_the_terminal_is_left_as_it_was() {
    let host = Host::alone(1);
    let shell = ["run", "--pty", "--env=PS1=ready>", "--", "bash", "--norc"];
    assert_eq!(run(host.program("python3").args(["-c", USER, &host.binary]).args(shell)).exits(0).stdout, "9 True\n");
    host.apollo(&shell).exits(2).says("needs a terminal");
    let spawn = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))";
    run(host.program("python3").args(["-c", spawn, &host.binary, "run", "--pty", "--", "no-such-program"])).exits(127);
}

#[test]
fn a_step_in_the_background_leaves_what_is_typed_to_the_shell() {
    let host = Host::alone(2);
    let helpers = USER.split("type_and_see(b\"\"").next().unwrap();
    let user = format!(
        r#"{helpers}type_and_see(b"", b"ready>")
type_and_see(b"srun -n2 sh -c 'echo $((6 * 7)); until [ -e go ]; do sleep 0.05; done' &\r", b"42")
type_and_see(b"sleep 0.5; touch go; wait $!; echo $? > status\rexit $((1 + 1))\r", b"exit\r\n")
os.waitpid(pid, 0)"#
    );
    let shell = ["run", "--pty", "--hosts=1", "--cpus=2", "--env=PS1=ready>", "--", "bash", "--norc"];
    run(host.program("python3").args(["-c", &user, &host.binary]).args(shell)).exits(0);
    assert_eq!(host.read("status"), "0\n");
}
