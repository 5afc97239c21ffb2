- name: Look for gpurig
  ansible.builtin.command:
    argv: "{{ gpurig_command + ['--version'] }}"
  register: gpurig_found
  changed_when: false
  failed_when: false

- name: Put gpurig on the host
  ansible.builtin.include_tasks: bootstrap.yml
  when: gpurig_found.rc != 0

- name: Probe
  ansible.builtin.command:
    argv: "{{ gpurig_command + ['probe', '--json'] }}"
  register: gpurig_probe
  changed_when: false

- name: Keep the machine file
  delegate_to: localhost
  become: false
  when: gpurig_machine_files | length > 0
  block:
    - name: Make its folder
      ansible.builtin.file:
        path: "{{ gpurig_machine_files }}"
        state: directory
        mode: "0755"
      changed_when: false
    - name: Write it
      ansible.builtin.copy:
        content: "{{ gpurig_probe.stdout }}"
        dest: "{{ gpurig_machine_files }}/{{ inventory_hostname }}.json"
        mode: "0644"
      changed_when: false  # the free disk differs every time

# The arguments go through a quoted command line on standard input, since the command module expands $VARIABLES.
- name: Install and verify
  ansible.builtin.command:
    argv: [/bin/sh]
    stdin: >-
      {{ (gpurig_command + ['install', '--yes', '--json', '--env', gpurig_env] + gpurig_options + ['--'] + gpurig_specs)
      | map('quote') | join(' ') }} </dev/null
  register: gpurig_install
  failed_when: gpurig_install.rc != 0 and not (gpurig_install.rc == 10 and gpurig_reboot | bool)
  changed_when: gpurig_install.rc == 10 or (gpurig_install.stdout is search('"changed". true'))

- name: Reboot, go on and verify
  when: gpurig_install.rc == 10
  block:
    - name: Reboot
      ansible.builtin.reboot:
      become: true
    - name: Resume
      ansible.builtin.command:
        argv: "{{ gpurig_command + ['resume', '--yes', '--json'] }}"
      changed_when: true
