/* old_kernel no-exit-info|no-pidfd|no-ptrace COMMAND...: runs COMMAND on what looks like an older or stricter Linux. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PIDFD_GET_INFO 0xC040FF0B
#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define UNLESS(value, skip) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, skip)
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, action)

int main(int argc, char **argv) {
    unsigned pidfd = strcmp(argv[1], "no-pidfd") ? SECCOMP_RET_ALLOW : SECCOMP_RET_ERRNO | ENOSYS;
    unsigned trace = strcmp(argv[1], "no-ptrace") ? SECCOMP_RET_ALLOW : SECCOMP_RET_ERRNO | EPERM;
    struct sock_filter rules[] = {
        LOAD(nr),
        UNLESS(SYS_pidfd_open, 1), RETURN(pidfd),
        UNLESS(SYS_pidfd_send_signal, 1), RETURN(pidfd),
        UNLESS(SYS_ptrace, 1), RETURN(trace),
        UNLESS(SYS_process_vm_readv, 1), RETURN(trace),
        UNLESS(SYS_ioctl, 3), LOAD(args[1]), UNLESS(PIDFD_GET_INFO, 1), RETURN(SECCOMP_RET_ERRNO | ENOTTY),
        RETURN(SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof rules / sizeof *rules, rules};
    if (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
        execvp(argv[2], argv + 2);
    perror("old_kernel");
    return 127;
}
