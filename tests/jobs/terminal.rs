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
}
