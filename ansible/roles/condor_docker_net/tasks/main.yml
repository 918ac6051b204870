- name: Make the folder of the knobs
  ansible.builtin.file:
    path: "{{ condor_docker_net_knobs_file | dirname }}"
    state: directory

# First, so that a new node never runs a job without them.
- name: Write the knobs
  ansible.builtin.template:
    src: knobs.conf.j2
    dest: "{{ condor_docker_net_knobs_file }}"
    mode: "0644"

- name: Install the package from a file
  when: condor_docker_net_package_file | length > 0
  vars:
    condor_docker_net_copy: "/var/cache/condor_docker_net-package{{ condor_docker_net_package_file | splitext | last }}"
  block:
    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ condor_docker_net_package_file }}"
        dest: "{{ condor_docker_net_copy }}"
        mode: "0644"

    - name: Install the .deb
      when: condor_docker_net_copy.endswith('.deb') and not ansible_check_mode
      ansible.builtin.apt:
        deb: "{{ condor_docker_net_copy }}"

    - name: Install the RPM
      when: condor_docker_net_copy.endswith('.rpm') and not ansible_check_mode
      ansible.builtin.dnf:
        name: "{{ condor_docker_net_copy }}"
        disable_gpg_check: true  # our packages are not signed

- name: Install the package from a repository
  when: condor_docker_net_package_file | length == 0
  ansible.builtin.package:
    name: "{{ 'condor-docker-net' if ansible_facts['os_family'] == 'Debian' else 'condor_docker_net' }}"

- name: Set the host up
  vars:
    condor_docker_net_setup: >-
      {{ ['condor_docker_net', 'setup'] + (['--role', condor_docker_net_role] if condor_docker_net_role else []) }}
  block:
    - name: Ask whether setup has anything to do
      ansible.builtin.command:
        argv: "{{ condor_docker_net_setup + ['--check'] }}"
      register: condor_docker_net_check
      check_mode: false
      changed_when: ansible_check_mode and condor_docker_net_check.rc != 0
      # In check mode the program may not be there yet.
      failed_when: condor_docker_net_check.rc not in [0, 3] + [2] * ansible_check_mode

    - name: Run setup
      when: condor_docker_net_check.rc == 3
      ansible.builtin.command:
        argv: "{{ condor_docker_net_setup }}"
      changed_when: true
