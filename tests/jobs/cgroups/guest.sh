#!/bin/bash
# The first process of the test's virtual machine. It prints facts, and the test judges them.
# shellcheck disable=SC2016
export PATH=/bin APOLLO_HOME=/tmp/home
/bin/busybox --install -s /bin
mount -t proc none /proc
mount -t sysfs none /sys
mount -t devtmpfs none /dev
mount -t tmpfs none /tmp
mount -t cgroup2 none /sys/fs/cgroup
ip link set lo up
echo 'user:x:1000:1000::/tmp:/bin/bash' >/etc/passwd
cd /tmp || exit
exec 2>errors

base=/sys/fs/cgroup/service
echo '+memory +pids +cpu' >/sys/fs/cgroup/cgroup.subtree_control
mkdir $base

apollo() { su user -c 'exec apollo "$@"' -- - "$@"; }
say() { echo "$1: $(apollo --json "${@:2}" | tr -d '\n')"; }
wait_for() {
  for _ in {1..200}; do eval "$1" && return; sleep 0.1; done
  echo "gave up waiting until $1"
}
gate() { echo "until [ -e /tmp/$1 ]; do sleep 0.1; done"; }
left() { echo "$1: $(find $base -name 'apollo-task-*' | wc -l) cgroups, $(cat /proc/[0-9]*/cmdline | tr '\0' ' ' | grep -o 'sleep 60[0] ' | wc -l) sleeps"; }
up() {
  (
    echo 0 >"$1/cgroup.procs"
    exec su user -c 'exec apollo up -d --listen 127.0.0.1:0 --http off --cpus 3 --mem 1G --max-processes 64' >/dev/null
  )
}
own='cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)'

up $base
say undelegated hosts
apollo down
chown user $base $base/cgroup.{procs,threads,subtree_control}
wait_for "! grep -q . $base/cgroup.procs"
up $base
say delegated hosts

echo regular: "$(apollo run --cpus 2 --mem 100M -c "$own"'; echo $(id -u; cat memory.max cpu.weight pids.max /proc/self/oom_score_adj)')"
echo opportunistic: "$(apollo run --class opportunistic -c "sleep 1; $own"'; echo $(cat cpu.idle; cut -d" " -f19 /proc/self/stat; cat /proc/self/oom_score_adj)')"

neighbour=$(apollo submit --mem 50M -c "$(gate neighbour)")
apollo run --mem 20M,400M -- dd if=/dev/zero of=/dev/null bs=64M count=1
say hog tasks last
apollo run -c 'for _ in {1..300}; do setsid sleep 600 & done; wait'
say forks tasks last
touch neighbour
apollo wait "$neighbour"
say neighbour tasks "$neighbour"

apollo group set lab --cpus 0
apollo group set others --cpus 3
meek=$(apollo submit --group lab -c "$own; pwd > /tmp/dir; $(gate meek)")
wait_for '[ -s dir ]'
busy=$(apollo submit --group others --cpus 3 -c 'until [ -e /tmp/busy ]; do :; done')
wait_for "grep -q 'frozen 1' $(cat dir)/cgroup.events"
echo "frozen: $(grep frozen "$(cat dir)/cgroup.events")"
touch busy
apollo wait "$busy"
apollo group remove others
apollo group remove lab
wait_for "apollo tasks $meek | grep -q upgraded"
echo "thawed: $(grep frozen "$(cat dir)/cgroup.events")"
echo "upgraded: $(cat "$(cat dir)/cpu.weight")"
touch meek
apollo wait "$meek"
say meek tasks "$meek"

killed=$(apollo submit --class opportunistic --mem 800M -c "setsid sleep 600 & touch began; $(gate killed)")
wait_for '[ -e began ]'
apollo run --mem 800M -- touch killed
apollo wait "$killed"
say killed tasks "$killed"
left left

apollo submit --once -c 'setsid sleep 600 & touch again; wait' >/dev/null
wait_for '[ -e again ]'
echo 1 >$base/apollo-daemon/cgroup.kill
wait_for "! grep -q . $base/apollo-daemon/cgroup.procs"
left 'left by a crash'
up $base/apollo-daemon
say restarted hosts
left 'left after a restart'
cat errors
poweroff -f
