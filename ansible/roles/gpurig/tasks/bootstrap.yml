- name: Check that there is something to install it from
  ansible.builtin.assert:
    that: gpurig_source | length > 0
    fail_msg: gpurig is not on this host. Set gpurig_source to its wheel or its git+ URL.

- name: Make a folder for the installer
  ansible.builtin.tempfile:
    state: directory
  register: gpurig_scratch

- name: Copy the installer, and the wheel if it is one
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: "{{ gpurig_scratch.path }}/"
    mode: "0644"
  loop: "{{ [role_path + '/../../../install.sh'] + ([] if '://' in gpurig_source else [gpurig_source]) }}"

- name: Run it
  ansible.builtin.command:
    argv:
      - /bin/sh
      - "{{ gpurig_scratch.path }}/install.sh"
      - "{{ gpurig_source if '://' in gpurig_source else gpurig_scratch.path + '/' + (gpurig_source | basename) }}"
  changed_when: true

- name: Remove the folder
  ansible.builtin.file:
    path: "{{ gpurig_scratch.path }}"
    state: absent
